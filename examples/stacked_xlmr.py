"""Fine-tunes two stacked XLM-R encoders under one linear head to classify text."""

import argparse
import sys
import textwrap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import nn

import arguments
import remote
import reporting
import sampling
import text_data


class StackedEncoders(nn.Module):
    """The second encoder reads the first one's hidden states in place of word embeddings."""

    def __init__(self, pretrained: str, classes: int) -> None:
        super().__init__()
        self.first, self.second = (
            transformers.AutoModel.from_pretrained(
                pretrained,
                dtype=torch.float32,
                add_pooling_layer=False,
                # Dropout would shift the statistics that `standardize` keeps for evaluation.
                hidden_dropout_prob=0.0,
                attention_probs_dropout_prob=0.0,
            )
            for _ in range(2)
        )
        # The vocabulary is two thirds of XLM-R's weights, and a small data set uses little of it.
        self.first.get_input_embeddings().requires_grad_(False)
        self.second.set_input_embeddings(None)
        width = 2 * self.first.config.hidden_size
        # XLM-R gives all texts nearly the same vector, and the head needs their differences.
        self.standardize = nn.BatchNorm1d(width, momentum=0.3, affine=False)
        self.head = nn.Linear(width, classes)
        nn.init.zeros_(self.head.weight)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        # Transformers reads a 2-D mask to see if it is all ones, which would split the step.
        visible = attention_mask.bool()[:, None, None]
        lower = self.first(input_ids, attention_mask=visible).last_hidden_state
        upper = self.second(inputs_embeds=lower, attention_mask=visible).last_hidden_state
        # The second encoder was not pretrained on hidden states and at first loses most of what
        # they say, so the head sees both outputs.
        hidden = torch.cat([lower, upper], dim=-1)
        mask = attention_mask.unsqueeze(-1).to(hidden.dtype)
        return self.head(self.standardize((hidden * mask).sum(1) / mask.sum(1)))


@dataclass(frozen=True)
class Result:
    accuracy: float
    majority_accuracy: float
    texts_per_second: float
    compiles: int | None


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, count = parser.add_argument, arguments.at_least
    add("--device", type=arguments.device, default="xla", help="where to train")
    add("--all-devices", action="store_true", help="split the weights and batches over all of xla")
    add("--model", default="FacebookAI/xlm-roberta-base", help="Hugging Face name or folder")
    add(
        "--data",
        type=remote.location,
        help="CSV or JSON Lines file or URL; without it, movie reviews",
    )
    add("--text-column", default="text", help="column or key that holds the text")
    add("--label-column", default="label", help="column or key that holds the class")
    add("--encoding", default="utf-8", help="of a file that has no byte-order mark")
    add("--output", type=Path, default="stacked_xlmr.pt", help="file to save the weights in")
    add("--train-size", type=count(2), default=480, help="most texts to train on")
    add("--held-out-size", type=count(1), default=240, help="most texts to evaluate on")
    add("--max-length", type=count(3), default=32, help="tokens that each text is padded or cut to")
    add("--epochs", type=count(1), default=1, help="passes over the training texts")
    add("--batch-size", type=count(2), default=16, help="texts per step")
    add("--lr", type=arguments.positive_float, default=1e-5, help="the encoders' starting rate")
    add("--head-lr", type=arguments.positive_float, default=1e-3, help="the head's starting rate")
    add("--seed", type=int, default=0, help="for the head and the order of batches")
    args = parser.parse_args(argv)
    if args.all_devices and args.device != torch.device("xla"):
        parser.error("--all-devices needs --device xla")
    return args


def load_data(args: argparse.Namespace) -> text_data.LabelledTexts:
    if args.data is None:
        return text_data.movie_reviews()
    return text_data.read_texts(args.data, args.text_column, args.label_column, args.encoding)


def load_model(
    name: str, classes: int, max_length: int
) -> tuple[transformers.PreTrainedTokenizerBase, StackedEncoders]:
    try:
        model = StackedEncoders(name, classes)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, TypeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load {name!r} as an XLM-R encoder: {reason}") from None
    # XLM-R numbers its positions from just after the padding id.
    config = model.first.config
    limit = config.max_position_embeddings - config.pad_token_id - 1
    if max_length > limit:
        raise ValueError(f"--max-length is {max_length}, but {name} takes at most {limit} tokens")
    return tokenizer, model


def spread(model: nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    """Splits the weights over all xla devices, and returns the function that splits a batch."""
    import torch_xla.distributed.spmd as xs
    import torch_xla.runtime as xr
    from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

    xr.use_spmd()
    mesh = xs.get_1d_mesh("fsdp")
    SpmdFullyShardedDataParallel(model, mesh=mesh)  # marks the model's own parameters
    print(f"split over {mesh.size()} devices")
    return lambda batch: xs.mark_sharding(batch.to("xla"), mesh, ("fsdp", None))


def train(
    model: StackedEncoders,
    logits_of: Callable[[torch.Tensor], torch.Tensor],
    labels: torch.Tensor,
    args: argparse.Namespace,
) -> float:
    """Trains the model and returns the texts per second, compiling included."""
    batches = sampling.training_batches(len(labels), args.batch_size, args.epochs)
    steps = len(batches)
    encoders = [*model.first.parameters(), *model.second.parameters()]
    optimizer = torch.optim.AdamW(
        [{"params": encoders}, {"params": model.head.parameters(), "lr": args.head_lr}], args.lr
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)

    model.train()
    start = time.perf_counter()
    with reporting.progress_bar() as progress:
        task = progress.add_task("starting", total=steps)
        for step, batch in enumerate(batches, 1):
            loss = nn.functional.cross_entropy(logits_of(batch), labels[batch].to(args.device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            progress.advance(task)
            # The last read also keeps the clock running until the device has finished.
            if step % reporting.STEPS_PER_READ == 0 or step == steps:
                progress.update(task, description=f"loss {loss.item():.3f}")
        return batches.numel() / (time.perf_counter() - start)


def main(argv: Sequence[str] | None = None) -> Result:
    args = parse_arguments(argv)
    # It would list the checkpoint's language-model head, which is left out on purpose.
    transformers.logging.set_verbosity_error()
    torch.manual_seed(args.seed)
    try:
        data = load_data(args)
        training, held_out = sampling.hold_out(data.labels)
        if args.output.is_dir():
            raise ValueError(f"--output {args.output} is a folder; give the name of a file")
        args.output.parent.mkdir(parents=True, exist_ok=True)
        tokenizer, model = load_model(args.model, len(data.classes), args.max_length)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    training, held_out = training[: args.train_size], held_out[: args.held_out_size]
    print(
        f"{len(training):,} training and {len(held_out):,} held-out texts of {len(data.texts):,}, "
        f"{len(data.classes)} classes, on {args.device}"
    )
    # A mistyped label shows here as a class of its own.
    print("classes:", textwrap.shorten(", ".join(data.classes), 200))
    send = spread(model) if args.all_devices else lambda batch: batch.to(args.device)
    model.to(args.device)

    def logits_of(indices: torch.Tensor) -> torch.Tensor:
        # Padding to one length keeps the shapes, and so the compiled program, the same.
        tokens = tokenizer(
            [data.texts[i] for i in indices.tolist()],
            padding="max_length",
            truncation=True,
            max_length=args.max_length,
            return_tensors="pt",
        )
        return model(send(tokens["input_ids"]), send(tokens["attention_mask"]))

    speed = train(model, lambda batch: logits_of(training[batch]), data.labels[training], args)
    model.eval()
    labels = data.labels[held_out]
    result = Result(
        accuracy=sampling.accuracy(lambda b: logits_of(held_out[b]), labels, args.batch_size),
        majority_accuracy=int(labels.bincount().max()) / len(labels),
        texts_per_second=speed,
        compiles=reporting.compile_count(args.device),
    )
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    torch.save({"state_dict": weights, "classes": data.classes}, args.output)

    print(f"held-out accuracy: {result.accuracy:.1%}")
    print(f"majority class:    {result.majority_accuracy:.1%}")
    print(f"texts per second:  {result.texts_per_second:,.1f}")
    print(f"compiles:          {result.compiles}")
    print(f"weights:           {args.output}")
    return result


if __name__ == "__main__":
    main()
