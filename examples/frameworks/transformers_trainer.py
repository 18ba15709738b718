"""Trains a small Llama on the bytes of a text with the Transformers Trainer, on every device."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

import torch_xla

LENGTH = 32
HELD_OUT = 96


def samples(text: bytes) -> list[dict[str, torch.Tensor]]:
    """Pieces of one length, since each new shape would compile."""
    rows = torch.tensor(list(text[: len(text) // LENGTH * LENGTH])).view(-1, LENGTH)
    return [{"input_ids": row, "labels": row} for row in rows]


def train(_ordinal: int, args: argparse.Namespace) -> None:
    set_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=args.layers,
        num_attention_heads=4,
        tie_word_embeddings=True,
    )
    model = LlamaForCausalLM(config)
    options = TrainingArguments(
        args.output,
        max_steps=args.steps,
        learning_rate=5e-3,
        per_device_train_batch_size=args.batch_size,
        logging_steps=10,
        save_steps=args.save_every,
        bf16=args.bf16,
        fsdp=args.fsdp,
        fsdp_config={"xla": True, "xla_fsdp_v2": True} if args.fsdp else None,
    )
    data = samples(args.text.read_bytes() if args.text else "".join(topics.values()).encode())
    trainer = Trainer(model, options, train_dataset=data[HELD_OUT:], eval_dataset=data[:HELD_OUT])
    trainer.train(resume_from_checkpoint=args.resume)
    trainer.evaluate()
    trainer.save_model()  # for from_pretrained, on any device
    trainer.save_state()


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, help="a file of at least 4 kB; by default Python's own help")
    add("--output", default="llama", help="folder for the model and its checkpoints")
    add("--layers", type=int, default=2)
    add("--steps", type=int, default=200)
    add("--batch-size", type=int, default=16, help="on each device, or with --fsdp on all together")
    add("--save-every", type=int, default=100, help="steps between checkpoints")
    add("--resume", help="a checkpoint's folder")
    add("--bf16", action="store_true")
    add("--fsdp", action="store_true", help="split the model over the devices")
    args = parser.parse_args(argv)
    if args.text and not (args.text.is_file() and args.text.stat().st_size >= 4000):
        parser.error(f"--text: expected a file of at least 4 kB, got {args.text}")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    if args.fsdp:
        torch_xla.runtime.use_spmd()
        train(0, args)
    else:
        torch_xla.launch(train, (args,), start_method="fork")


if __name__ == "__main__":
    main()
