"""SavedModels, also in a process that has only TensorFlow. `make test-tensorflow` runs this."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import torch
import torchvision
import transformers
from torch import nn

from support.exports import export
from torch_xla import tf_saved_model_integration as integration

pytestmark = pytest.mark.long

# Without `site`, it finds only the folder that TensorFlow was installed in.
SERVE = f"""
import importlib.util, sys
sys.path.append({str(Path(tf.__file__).parents[1])!r})
assert not any(map(importlib.util.find_spec, ["torch", "jax", "podling", "torch_xla"]))
import numpy as np, tensorflow as tf
model = tf.saved_model.load("model")
np.savez("results.npz", **model.signatures[sys.argv[1]](**np.load("inputs.npz")))
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    tf.random.set_seed(0)


def serve(folder, *inputs, key="serving_default"):
    np.savez(folder / "inputs.npz", **{f"args_{i}": it.numpy() for i, it in enumerate(inputs)})
    subprocess.run([sys.executable, "-I", "-S", "-c", SERVE, key], cwd=folder, check=True)
    return torch.from_numpy(np.load(folder / "results.npz")["output_0"])


def reloaded(module, folder):
    integration.save_stablehlo_graph_as_tf(module, folder)
    return tf.saved_model.load(folder)


def tensors(results):
    return [torch.tensor(it.numpy()) for it in results]


def test_resnet_50(tmp_path):
    model, images = torchvision.models.resnet50(), torch.randn(2, 3, 224, 224)
    with torch.no_grad():
        for _ in range(3):  # statistics that are not the initial ones
            model(torch.randn(2, 3, 64, 64))
        expected = model.eval()(images)
    examples = (torch.zeros_like(images),)
    integration.save_torch_module_as_tf_saved_model(model, examples, tmp_path / "model")
    assert (tmp_path / "model/saved_model.pb").stat().st_size < 5e6  # the weights are variables
    torch.testing.assert_close(serve(tmp_path, images), expected, rtol=0, atol=1e-4)


def test_bert_by_the_command(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=1000, num_hidden_layers=2, **sizes)
    model = transformers.BertForMaskedLM(config).eval()
    ids, mask = torch.randint(1000, (2, 32)), (torch.arange(32) < torch.tensor([[32], [20]])).long()
    export(model, torch.zeros_like(ids), torch.ones_like(mask)).save(tmp_path / "export")
    command = [sys.executable, "-m", integration.__name__, "export", "model", "-k", "fill"]
    subprocess.run([*command, "-a", "tpu_func"], cwd=tmp_path, check=True)
    assert b"tpu_func" in (tmp_path / "model/saved_model.pb").read_bytes()
    torch.testing.assert_close(serve(tmp_path, ids, mask, key="fill"), model(ids, mask).logits)


def test_arguments_that_are_unused_or_fixed(tmp_path):
    module = export(
        lambda _, x, times, none: x.erf() * times, torch.ones(1), torch.ones(3), 2, None
    )
    function, x = integration.make_tf_function(module), torch.randn(3)
    saved, unused = reloaded(module, tmp_path), np.ones(1, np.float32)
    for each in function, tf.function(function, jit_compile=True), saved.f:
        torch.testing.assert_close(tensors(each(unused, x.numpy(), 2)), [x.erf() * 2])
    for each in function, saved.f:
        with pytest.raises(tf.errors.InvalidArgumentError, match="exported as the constant 2"):
            each(unused, x.numpy(), 3)
    with pytest.raises(TypeError, match="takes 3 arguments"):
        function(x.numpy())
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape"):
        function(unused, unused, 2)


def test_writes_and_selected_rows(tmp_path):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("_total é", torch.zeros(4))

        def forward(self, x):
            total = self.get_buffer("_total é").add_(x)
            x.mul_(2)
            return total[total > 1]

    module, x = export(Counter(), torch.zeros(4)), torch.tensor([0.1, 0.7, 2.0, 0.4])
    saved = reloaded(module, tmp_path)
    for function in integration.make_tf_function(module), saved.f:
        model = Counter()
        for _ in range(3):
            torch.testing.assert_close(tensors(function(x.numpy())), [model(x.clone()), x * 2])


def test_each_call_draws_new_numbers(tmp_path):
    saved = reloaded(export(nn.Dropout(), torch.ones(1000)), tmp_path)
    first, second = (tensors(saved.f(tf.ones(1000)))[0] for _ in range(2))
    assert first.unique().tolist() == [0, 2]
    assert 400 < (first != second).sum() < 600


def test_bfloat16(tmp_path):
    model, rows = nn.Embedding(5, 3).bfloat16(), torch.tensor([4, 0])
    saved = reloaded(export(model, rows), tmp_path)
    (found,) = saved.f(rows.numpy())
    assert (found.dtype, found.numpy().tolist()) == (tf.bfloat16, model(rows).tolist())


def test_what_is_refused_writes_nothing(tmp_path):
    model, x = nn.Linear(2, 2), torch.ones(3, 2)
    with pytest.raises(RuntimeError, match="no weight"):
        integration.save_stablehlo_graph_as_tf(export(model, x, export_weights=False), tmp_path)
    with pytest.raises(TypeError, match="exported_program_to_stablehlo"):
        integration.save_stablehlo_graph_as_tf(model, tmp_path)
    with pytest.raises(RuntimeError, match="Drop dynamic_shapes"):
        integration.save_torch_module_as_tf_saved_model(
            model, (x,), tmp_path, ({0: torch.export.Dim("batch")},)
        )
    assert not list(tmp_path.iterdir())
