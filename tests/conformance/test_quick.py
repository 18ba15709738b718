"""The common entries of OpInfo, which must be right in float32 with no fallback."""

import subprocess
import sys
from pathlib import Path

import pytest

from conformance.results import Outcome, ResultFile

SAMPLES = 6

ELEMENTWISE = ["abs", "add", "addcdiv", "addcmul", "clamp", "div.no_rounding_mode", "eq", "exp"]
ELEMENTWISE += ["lerp", "log", "masked_fill", "maximum", "mul", "pow", "rsqrt", "sigmoid", "sqrt"]
ELEMENTWISE += ["sub", "tanh", "where"]
REDUCTIONS = ["amax", "argmax", "cumsum", "linalg.vector_norm", "log_softmax", "mean", "softmax"]
REDUCTIONS += ["sum", "var"]
PRODUCTS = ["addmm", "bmm", "matmul"]
MOVEMENT = ["__getitem__", "arange", "as_strided", "cat", "expand", "flip", "full", "gather"]
MOVEMENT += ["index_put", "index_select", "permute", "reshape", "scatter_add", "split", "tril"]
LAYERS = ["adaptive_avg_pool2d", "avg_pool2d", "batch_norm", "conv2d", "cross_entropy", "dropout"]
LAYERS += ["embedding", "gelu", "layer_norm", "linear", "max_pool2d", "mse_loss", "relu"]
LAYERS += ["scaled_dot_product_attention", "silu"]
NAMES = ELEMENTWISE + REDUCTIONS + PRODUCTS + MOVEMENT + [f"nn.functional.{n}" for n in LAYERS]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    # In a process of its own, because importing OpInfo freezes PyTorch's backend flags.
    path = tmp_path_factory.mktemp("conformance") / "results.jsonl"
    command = [sys.executable, "-m", "conformance", "--dtypes", "float32", "--ops", *NAMES]
    command += ["--samples", str(SAMPLES), "--json", str(path)]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    found = ResultFile(path, device="xla", samples=SAMPLES).load()
    assert found, run.stderr
    return found


@pytest.mark.parametrize("name", NAMES)
def test_right_on_the_device(results, name):
    result = results[name, "float32"]
    assert result.outcome is Outcome.RIGHT, f"{result.detail} {result.sample} {result.fallbacks}"
