"""Exports two pretrained models into a folder, runs them there with run_in_jax.py, and compares
their logits with the CPU's: check.py FOLDER"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers

from torch_xla.stablehlo import save_as_stablehlo


def check(model: torch.nn.Module, inputs: dict[str, torch.Tensor], folder: Path) -> None:
    program = torch.export.export(model, (), inputs)
    start = time.perf_counter()
    save_as_stablehlo(program, folder)
    seconds = time.perf_counter() - start

    given, found = folder / "inputs.npz", folder / "results.npz"
    np.savez(given, *inputs.values())
    runner = Path(__file__).with_name("run_in_jax.py")
    subprocess.run([sys.executable, runner, folder, given, found], check=True)
    with torch.no_grad():
        expected = model(**inputs).logits.numpy()
    error = np.abs(np.load(found)["arr_0"] - expected).max()
    largest = np.abs(expected).max()
    print(f"{folder}: saved in {seconds:.0f} s. Logits up to {largest:.0f} differ by {error:.1e}.")


def main(folder: Path) -> None:
    torch.manual_seed(0)
    resnet = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    check(resnet, {"pixel_values": torch.randn(2, 3, 224, 224)}, folder / "resnet-50")

    name = "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    texts = ["The quick brown fox jumps over the", "Once upon a"]
    batch = tokenizer(texts, padding="max_length", max_length=32, return_tensors="pt")
    gpt2 = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    check(gpt2, dict(batch), folder / "gpt2")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
