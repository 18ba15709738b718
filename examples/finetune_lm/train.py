"""Fine-tunes a pretrained language model on a text file, and reports its held-out loss."""

import argparse
import math
import re
import sys
import tempfile
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import transformers

import torch_xla.runtime as xr
from podling.data import read_text

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, reporting, sampling
from common.texts import movie_reviews

# The fused attention kernels work on blocks of this many tokens.
BLOCK = 128
# A tokenizer needs a hundred times its text's memory, so it gets pieces that end with a word.
PIECE = re.compile(r".{1,100000}\S{0,1000}", re.DOTALL)

LossOf = Callable[[torch.Tensor], torch.Tensor]


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add, count = parser.add_argument, cli.at_least
    add("--device", type=cli.device, default="xla", help="where to train")
    add(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Hugging Face name or folder"
    )
    add("--data", help="text file or URL; without it, movie reviews")
    add("--encoding", default="utf-8", help="of a file that has no byte-order mark")
    add("--output", type=Path, default="finetuned_lm", help="folder to save the model in")
    add("--length", type=count(BLOCK), default=BLOCK, help=f"tokens a row, a multiple of {BLOCK}")
    add("--batch-size", type=count(1), default=2, help="rows per step")
    add("--steps", type=count(1), default=20, help="the text repeats if it is too short for them")
    add("--held-out-size", type=count(1), default=8, help="most rows to evaluate on")
    add("--lr", type=cli.positive_float, default=1e-4, help="the starting rate")
    add(
        "--precision",
        choices=["auto", "bfloat16", "float32"],
        default="auto",
        help="auto is bfloat16 autocast on an accelerator, and float32 on a CPU",
    )
    add("--seed", type=int, default=0, help="for the order of rows")
    args = parser.parse_args(argv)
    if args.length % BLOCK:
        parser.error(f"argument --length: expected a multiple of {BLOCK}, got {args.length}")
    return args


def is_accelerator(device: torch.device) -> bool:
    return xr.device_type() != "CPU" if device.type == "xla" else device.type != "cpu"


def load_text(path: str | None, encoding: str = "utf-8") -> str:
    if path is None:
        # The package has all the praise first, so the held-out end would be only blame.
        texts = movie_reviews().texts
        order = torch.randperm(len(texts), generator=torch.Generator().manual_seed(0))
        return "\n".join(texts[i] for i in order.tolist())
    # The tokenizer knows composed accents.
    return unicodedata.normalize("NFC", read_text(path, encoding)).strip()


def cut_into_rows(
    text: str, tokenizer: transformers.PreTrainedTokenizerBase, length: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Training rows, and the last tenth as held-out ones. All are full, so none needs a mask."""
    pieces = (tokenizer.encode(it[0], add_special_tokens=False) for it in PIECE.finditer(text))
    tokens = torch.cat([torch.LongTensor(piece) for piece in pieces])
    count = len(tokens) // length
    if count < 2:
        raise ValueError(
            f"the text has {len(tokens):,} tokens, but one row to train on and one to hold out "
            f"need {2 * length:,}; give more text{' or a smaller --length' * (length > BLOCK)}"
        )
    whole = tokens[: count * length].view(count, length)
    held_out = max(count // 10, 1)
    return whole[:-held_out], whole[-held_out:]


def load_model(
    name: str, length: int
) -> tuple[transformers.PreTrainedTokenizerBase, transformers.PreTrainedModel]:
    try:
        # bfloat16 weights would round a small update away.
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, TypeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load {name!r} as a causal language model: {reason}") from None
    if length > (limit := getattr(model.config, "max_position_embeddings", length)):
        raise ValueError(f"--length is {length}, but {name} takes at most {limit} tokens")
    return tokenizer, model


def check_output(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"--output {folder} is no folder to write in: {error.strerror}") from None


@torch.no_grad()
def held_out_loss(model: torch.nn.Module, loss_of: LossOf, rows: torch.Tensor) -> float:
    """The mean for a token. Row by row, any number of rows takes one program."""
    model.eval()
    return sum(loss_of(row[None]).item() for row in rows) / len(rows)


def train(
    model: torch.nn.Module, loss_of: LossOf, rows: torch.Tensor, args: argparse.Namespace
) -> float:
    """Trains the model and returns the tokens per second, compiling included."""
    epochs = math.ceil(args.steps / max(len(rows) // args.batch_size, 1))
    batches = sampling.training_batches(len(rows), args.batch_size, epochs)[: args.steps]
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=args.steps)

    def step(batch: torch.Tensor) -> torch.Tensor:
        loss = loss_of(rows[batch])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return loss

    model.train()
    return reporting.run_steps(step, batches) * args.length


def main(argv: Sequence[str] | None = None) -> tuple[float, float]:
    """Returns the held-out loss before and after."""
    args = parse_arguments(argv)
    # The tokenizer would warn that the text is longer than a row may be.
    transformers.logging.set_verbosity_error()
    with cli.exit_on_bad_input():
        text = load_text(args.data, args.encoding)
        tokenizer, model = load_model(args.model, args.length)
        training, held_out = cut_into_rows(text, tokenizer, args.length)
        check_output(args.output)
    held_out = held_out[: args.held_out_size]
    narrow = (
        is_accelerator(args.device) if args.precision == "auto" else args.precision != "float32"
    )
    print(
        f"{len(training):,} training and {len(held_out):,} held-out rows "
        f"of {args.length:,} tokens, on {args.device} in {'bfloat16' if narrow else 'float32'}"
    )
    torch.manual_seed(args.seed)
    model.to(args.device)

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        tokens = rows.to(args.device)
        with torch.autocast(args.device.type, torch.bfloat16, enabled=narrow):
            return model(tokens, labels=tokens).loss

    before = held_out_loss(model, loss_of, held_out)
    speed = train(model, loss_of, training, args)
    after = held_out_loss(model, loss_of, held_out)
    print(f"held-out loss:     {before:.4f} before, {after:.4f} after")
    print(f"tokens per second: {speed:,.1f}")
    print(f"compiles:          {reporting.compile_count(args.device)}")
    if not math.isfinite(after):
        sys.exit("error: the loss is not finite, so nothing was saved; give a smaller --lr")
    model.cpu().save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
    print(f"model:             {args.output}")
    return before, after


if __name__ == "__main__":
    main()
