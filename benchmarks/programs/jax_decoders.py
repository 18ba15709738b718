"""Llama and Mixtral in JAX."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from programs import rows
from programs.jax_layers import HALF, Layout, Tree, cross_entropy, project, rms_norm
from programs.rows import Row


def weights(row: Row, layout: Layout) -> Tree:
    def widening(size: int) -> Tree:
        return layout.array((row.width, size), "fsdp", layout.features)

    def narrowing(size: int) -> Tree:
        return layout.array((size, row.width), layout.features, "fsdp")

    gain, keys = layout.array((row.width,)), widening(row.width // row.heads * row.key_heads)
    layer = {"query": widening(row.width), "key": keys, "value": keys, "out": narrowing(row.width)}
    layer |= {"attention_gain": gain, "inner_gain": gain}
    if row.model == "mixtral":
        layer["router"] = layout.array((row.width, rows.EXPERTS))
        layer["gate_and_up"] = layout.array((rows.EXPERTS, row.width, 2 * row.inner))
        layer["down"] = layout.array((rows.EXPERTS, row.inner, row.width))
    else:
        layer |= {"gate": widening(row.inner), "up": widening(row.inner)}
        layer["down"] = narrowing(row.inner)
    ends = {"words": narrowing(row.words), "head": widening(row.words), "gain": gain}
    if not row.is_searched:
        return ends | {"layers": [layer] * row.layers}

    def stacked(it: Tree) -> Tree:
        return layout.array((row.layers, *it.shape), None, *it.sharding.spec)

    return ends | {"layers": jax.tree.map(stacked, layer)}


def _rotate(x: Array) -> Array:
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -(jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, -1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(turned, -1).astype(HALF)


def _attention(row: Row, layout: Layout, layer: Tree, x: Array, lengths: Array | None) -> Array:
    def heads(name: str) -> Array:
        projected = layout.pin(project(x, layer[name]), layout.features)
        return projected.reshape(*x.shape[:2], -1, row.width // row.heads)

    query, key, value = heads("query"), heads("key"), heads("value")
    mixed = layout.attend(_rotate(query), _rotate(key), value, lengths, is_causal=True)
    return project(layout.pin(mixed.reshape(x.shape), layout.features), layer["out"])


def _feed_forward(layout: Layout, layer: Tree, x: Array) -> Array:
    gate, up = (layout.pin(project(x, layer[name]), layout.features) for name in ("gate", "up"))
    return project(jax.nn.silu(gate) * up, layer["down"])


@jax.custom_vjp
def _permute(x: Array, order: Array, inverse: Array) -> Array:
    """Its gradient is a gather too, where JAX's own would be a scatter."""
    return x.at[order].get(mode="promise_in_bounds")


_permute.defvjp(
    lambda x, order, inverse: (_permute(x, order, inverse), (order, inverse)),
    lambda orders, gradient: (_permute(gradient, orders[1], orders[0]), None, None),
)


def _experts(row: Row, layout: Layout, layer: Tree, x: Array) -> Array:
    grouped: Callable[..., Array] = lax.ragged_dot
    if row.has_grouped_kernels and layout.platform == "cuda" and row.width % 128 == 0:
        from programs.jax_hopper import ragged_dot as grouped
    tokens = x.reshape(-1, x.shape[-1])
    odds = jax.nn.softmax(project(tokens, layer["router"]).astype(jnp.float32))
    shares, experts = lax.top_k(odds, rows.EXPERTS_PER_TOKEN)
    shares /= shares.sum(-1, keepdims=True)
    order = jnp.argsort(experts.ravel())
    inverse = jnp.argsort(order)
    sizes = jax.nn.one_hot(experts.ravel(), rows.EXPERTS, dtype=jnp.int32).sum(0)
    routed = _permute(jnp.repeat(tokens, rows.EXPERTS_PER_TOKEN, 0), order, inverse)
    gate, up = jnp.split(grouped(routed, layer["gate_and_up"].astype(HALF), sizes), 2, -1)
    results = grouped(jax.nn.silu(gate) * up, layer["down"].astype(HALF), sizes)
    results = _permute(results, inverse, order).reshape(*shares.shape, -1)
    return (results * shares[..., None]).sum(1).reshape(x.shape)


def _layer(row: Row, layout: Layout, lengths: Array | None, x: Array, layer: Tree) -> Array:
    normed = layout.pin(rms_norm(x, layer["attention_gain"]))
    x = layout.pin(x + _attention(row, layout, layer, normed, lengths))
    normed = layout.pin(rms_norm(x, layer["inner_gain"]))
    if row.model == "mixtral":
        return layout.pin(x + _experts(row, layout, layer, normed))
    return layout.pin(x + _feed_forward(layout, layer, normed))


def _is_costly(primitive: Any, *_: Any, **__: Any) -> bool:
    return any(it in primitive.name for it in ("dot_general", "attention", "pallas_call"))


def loss(row: Row, layout: Layout, model: Tree, batch: Tree, _seed: Array) -> Array:
    tokens, lengths = batch["tokens"], batch.get("lengths")
    x = layout.pin(model["words"][tokens])
    step: Callable[[Array, Tree], Array] = functools.partial(_layer, row, layout, lengths)
    if row.is_searched:
        # Products and attention are kept, which is the least recomputation that fits.
        step = jax.checkpoint(step, prevent_cse=False, policy=_is_costly)
        x, _ = lax.scan(lambda x, layer: (step(x, layer), None), x, model["layers"])
    else:
        x = functools.reduce(step, model["layers"], x)
    logits = project(layout.pin(rms_norm(x, model["gain"])), model["head"])
    losses = cross_entropy(layout.pin(logits, layout.features), jnp.roll(tokens, -1, 1))
    if lengths is None:
        return losses.mean()
    return losses.mean(where=jnp.arange(1, row.length + 1) < lengths[:, None])
