"""The networks of models.py as a JAX user would write them: channels last, kernels [in, out].

Each takes the PyTorch model's tensors by name, and replaces in that dict the buffers it updates.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

State = dict[str, Array]
_TABLES = ("words.weight", "positions.weight")


def from_pytorch(name: str, array: np.ndarray) -> np.ndarray:
    if not name.endswith("weight") or name in _TABLES:
        return array
    return array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T


def linear(s: State, name: str, x: Array) -> Array:
    return x @ s[f"{name}weight"] + s[f"{name}bias"]


def layer_norm(s: State, name: str, x: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    # With rsqrt, XLA takes minutes to compile a deep network for the CPU.
    normed = centred / jnp.sqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5)
    return normed * s[f"{name}.weight"] + s[f"{name}.bias"]


def attend(query: Array, key: Array, value: Array, heads: int) -> Array:
    split = (x.reshape(*x.shape[:2], heads, -1) for x in (query, key, value))
    return jax.nn.dot_product_attention(*split).reshape(query.shape)


def encoder(s: State, name: str, x: Array, heads: int, activation: Callable[..., Array]) -> Array:
    for layer in (f"{name}.layers.{i}" for i in range(12)):
        query, key, value = jnp.split(linear(s, f"{layer}.self_attn.in_proj_", x), 3, -1)
        mixed = linear(s, f"{layer}.self_attn.out_proj.", attend(query, key, value, heads))
        x = layer_norm(s, f"{layer}.norm1", x + mixed)
        hidden = activation(linear(s, f"{layer}.linear1.", x))
        x = layer_norm(s, f"{layer}.norm2", x + linear(s, f"{layer}.linear2.", hidden))
    return x


def convolve(x: Array, kernel: Array, stride: int, padding: int) -> Array:
    dims = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, [stride] * 2, [(padding,) * 2] * 2, None, None, dims)


def conv_norm(s: State, conv: str, norm: str, x: Array, stride: int = 1) -> Array:
    kernel = s[f"{conv}.weight"]
    x = convolve(x, kernel, stride, len(kernel) // 2)
    mean, variance, count = x.mean((0, 1, 2)), x.var((0, 1, 2)), x.size // x.shape[-1]
    for name, value in (("mean", mean), ("var", variance * (count / (count - 1)))):
        s[f"{norm}.running_{name}"] = 0.9 * s[f"{norm}.running_{name}"] + 0.1 * value
    return (x - mean) * (lax.rsqrt(variance + 1e-5) * s[f"{norm}.weight"]) + s[f"{norm}.bias"]


gelu = functools.partial(jax.nn.gelu, approximate=False)
relu = jax.nn.relu


def transformer(s: State, x: Array) -> Array:
    return linear(s, "2.", encoder(s, "0", x, 2, relu).reshape(len(x), -1))


def mlp(s: State, x: Array) -> Array:
    return linear(s, "4.", relu(linear(s, "2.", relu(linear(s, "0.", x)))))


def resnet(s: State, x: Array) -> Array:
    def unit(name: str, x: Array, stride: int = 1) -> Array:
        return conv_norm(s, f"{name}.0", f"{name}.1", x, stride)

    x = relu(unit("0", x.transpose(0, 2, 3, 1)))
    for block in range(2, 11):
        stride = 2 if block in (5, 8) else 1
        y = unit(f"{block}.second", relu(unit(f"{block}.first", x, stride)))
        x = relu(y + (x if stride == 1 else unit(f"{block}.shortcut", x, stride)))
    return linear(s, "13.", x.mean((1, 2)))


def resnet50(s: State, x: Array) -> Array:
    x = relu(conv_norm(s, "conv1", "bn1", x.transpose(0, 2, 3, 1), 2))
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for stage, blocks in enumerate((3, 4, 6, 3), 1):
        for block in range(blocks):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            y = relu(conv_norm(s, f"{name}.conv1", f"{name}.bn1", x))
            y = relu(conv_norm(s, f"{name}.conv2", f"{name}.bn2", y, stride))
            y = conv_norm(s, f"{name}.conv3", f"{name}.bn3", y)
            if block == 0:
                x = conv_norm(s, f"{name}.downsample.0", f"{name}.downsample.1", x, stride)
            x = relu(x + y)
    return linear(s, "fc.", x.mean((1, 2)))


def bert(s: State, tokens: Array) -> Array:
    x = s["words.weight"][tokens] + s["positions.weight"][: tokens.shape[1]]
    x = encoder(s, "encoder", layer_norm(s, "norm", x), 12, gelu)
    return linear(s, "head.", jnp.tanh(linear(s, "pool.", x[:, 0])))


def project(s: State, block: str, x: Array) -> list[Array]:
    normed = layer_norm(s, f"{block}.attention_norm", x)
    return [linear(s, f"{block}.{name}.", normed) for name in ("query", "key", "value")]


def feed_forward(s: State, block: str, x: Array, activation: Callable[..., Array]) -> Array:
    hidden = linear(s, f"{block}.expand.", layer_norm(s, f"{block}.mlp_norm", x))
    return x + linear(s, f"{block}.contract.", activation(hidden))


def vit(s: State, images: Array) -> Array:
    x = convolve(images.transpose(0, 2, 3, 1), s["patches.weight"], 4, 0) + s["patches.bias"]
    x = x.reshape(len(x), -1, x.shape[-1])
    x = jnp.concatenate([jnp.tile(s["token"], (len(x), 1, 1)), x], 1) + s["positions"]
    for block in (f"blocks.{i}" for i in range(4)):
        query, key, value = project(s, block, x)
        x = x + linear(s, f"{block}.mix.", attend(query, key, value, 3))
        x = feed_forward(s, block, x, gelu)
    return linear(s, "head.", layer_norm(s, "norm", x[:, 0]))


def gpt2(s: State, inputs: Array) -> Array:
    token, position = inputs[:, 0], inputs[0, 1]
    x = s["words.weight"][token] + s["positions.weight"][position]
    for block in (f"blocks.{i}" for i in range(12)):
        query, key, value = (y.reshape(1, 12, 1, 64) for y in project(s, block, x))
        for name, new in ((f"{block}.keys", key), (f"{block}.values", value)):
            s[name] = lax.dynamic_update_slice_in_dim(s[name], new, position, 2)
        scores = query @ s[f"{block}.keys"].mT / 8
        weights = jax.nn.softmax(scores, where=jnp.arange(scores.shape[-1]) <= position)
        x = x + linear(s, f"{block}.mix.", (weights @ s[f"{block}.values"]).reshape(1, 768))
        x = feed_forward(s, block, x, jax.nn.gelu)
    return layer_norm(s, "norm", x) @ s["words.weight"].T
