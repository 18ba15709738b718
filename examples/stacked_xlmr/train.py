"""Fine-tunes two stacked XLM-R encoders under one linear head to classify text."""

import argparse
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import transformers
from torch import nn

import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, reporting, sampling, texts
from stacked_xlmr.model import StackedEncoders


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add, count = parser.add_argument, cli.at_least
    add("--device", type=cli.device, default="xla", help="where to train")
    add("--all-devices", action="store_true", help="split the weights and batches over all of xla")
    add("--model", default="FacebookAI/xlm-roberta-base", help="Hugging Face name or folder")
    add("--data", help="CSV or JSON Lines file or URL; without it, movie reviews")
    add("--text-column", default="text", help="column or key that holds the text")
    add("--label-column", default="label", help="column or key that holds the class")
    add("--encoding", default="utf-8", help="of a file that has no byte-order mark")
    add("--output", type=Path, default="stacked_xlmr.pt", help="file to save the weights in")
    add("--train-size", type=count(2), default=480, help="most texts to train on")
    add("--held-out-size", type=count(1), default=240, help="most texts to evaluate on")
    add("--max-length", type=count(3), default=32, help="tokens that each text is padded or cut to")
    add("--epochs", type=count(1), default=1, help="passes over the training texts")
    add("--batch-size", type=count(2), default=16, help="texts per step")
    add("--lr", type=cli.positive_float, default=1e-5, help="the encoders' starting rate")
    add("--head-lr", type=cli.positive_float, default=1e-3, help="the head's starting rate")
    add("--seed", type=int, default=0, help="for the head and the order of batches")
    args = parser.parse_args(argv)
    if args.all_devices and args.device != torch.device("xla"):
        parser.error("--all-devices needs --device xla")
    return args


def load_data(args: argparse.Namespace) -> texts.LabelledTexts:
    if args.data is None:
        return texts.movie_reviews()
    return texts.read_texts(args.data, args.text_column, args.label_column, args.encoding)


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
    encoders = [*model.first.parameters(), *model.second.parameters()]
    optimizer = torch.optim.AdamW(
        [{"params": encoders}, {"params": model.head.parameters(), "lr": args.head_lr}], args.lr
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=len(batches))

    def step(batch: torch.Tensor) -> torch.Tensor:
        loss = nn.functional.cross_entropy(logits_of(batch), labels[batch].to(args.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return loss

    model.train()
    return reporting.run_steps(step, batches)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    # It would list the checkpoint's language-model head, which is left out on purpose.
    transformers.logging.set_verbosity_error()
    torch.manual_seed(args.seed)
    with cli.exit_on_bad_input():
        data = load_data(args)
        training, held_out = sampling.hold_out(data.labels)
        if args.output.is_dir():
            raise ValueError(f"--output {args.output} is a folder; give the name of a file")
        args.output.parent.mkdir(parents=True, exist_ok=True)
        tokenizer, model = load_model(args.model, len(data.classes), args.max_length)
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
    accuracy = sampling.accuracy(lambda batch: logits_of(held_out[batch]), labels, args.batch_size)
    compiles = reporting.compile_count(args.device)
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    torch.save({"state_dict": weights, "classes": data.classes}, args.output)

    print(f"held-out accuracy: {accuracy:.1%}")
    print(f"majority class:    {int(labels.bincount().max()) / len(labels):.1%}")
    print(f"texts per second:  {speed:,.1f}")
    print(f"compiles:          {compiles}")
    print(f"weights:           {args.output}")


if __name__ == "__main__":
    main()
