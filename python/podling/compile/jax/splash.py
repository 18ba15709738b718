"""JAX's splash attention, with the operands and results of Podling's attention op."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as kernels
from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_mask as masks

_LANES = 128
_BLOCK = 512
# JAX tests its kernel with head sizes that are multiples of this.
_FEATURES = 64
# The fused backward pass writes one copy of the queries' gradient for each block of keys.
_MOST_FUSED_BLOCKS = 8


def _block(length: int, most: int) -> int:
    return max(size for size in range(_LANES, most + 1, _LANES) if length % size == 0)


def block_sizes(queries: int, keys: int, generation: int, is_dense: bool) -> Any:
    # From v6e on, the matrix unit and the kernel's memory are larger. A dense mask takes that room.
    is_large = generation >= 6 and not is_dense
    most = 2 * _BLOCK if is_large else _BLOCK
    q, kv = _block(queries, most), _block(keys, most)
    compute = _block(kv, _BLOCK)
    fused = is_large and keys // kv <= _MOST_FUSED_BLOCKS
    return kernels.BlockSizes(
        block_q=q,
        block_kv=kv,
        block_kv_compute=compute,
        block_q_dkv=q,
        block_kv_dkv=kv,
        block_kv_dkv_compute=compute,
        block_q_dq=None if fused else q,
        block_kv_dq=None if fused else kv,
        use_fused_bwd_kernel=fused,
    )


def _padded(x: Any) -> Any:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % _FEATURES)])


@dataclass(frozen=True)
class Splash:
    generation: int
    scale: float
    causal: bool = False
    window: int = 0
    segments: bool = False
    mask: bool = False
    soft_cap: float | None = None

    def _kernel(self, q: Any, k: Any, dense: Any, **options: Any) -> Any:
        shape = q.shape[1], k.shape[1]
        if dense is not None:
            if self.causal:
                distance = jnp.arange(shape[0])[:, None] - jnp.arange(shape[1])
                dense &= (distance >= 0) & (distance < (self.window or shape[0]))
            mask = dense
        elif self.window:
            mask = masks.MultiHeadMask([masks.LocalMask(shape, (self.window - 1, 0), 0)] * len(q))
        else:
            pattern = masks.CausalMask if self.causal else masks.FullMask
            mask = masks.MultiHeadMask([pattern(shape)] * len(q))
        kernel = kernels.make_splash_mha_single_device(
            mask,
            block_sizes=block_sizes(*shape, self.generation, self.mask),
            attn_logits_soft_cap=self.soft_cap,
            **options,
        )
        # JAX has made this flag an array, which it then cannot read while it traces.
        is_dynamic = True if self.mask else None
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=is_dynamic)
        return kernel

    def _scaled(self, x: Any) -> Any:
        return (x.astype(jnp.float32) * self.scale).astype(x.dtype)

    def _over_batch(self, one: Any, q: Any, k: Any, v: Any, rest: tuple[Any, ...]) -> Any:
        others = list(rest)
        segments = kernels.SegmentIds(others.pop(0), others.pop(0)) if self.segments else None
        dense = others.pop(0) if self.mask else None
        if dense is not None and len(dense) == 1:
            one, dense = functools.partial(one, dense[0]), ()
        else:
            dense = (dense,)
        return jax.vmap(one)(*dense, *map(_padded, (self._scaled(q), k, v)), segments, *others)

    def output(self, q: Any, k: Any, v: Any, *rest: Any) -> Any:
        """The output alone, which JAX can differentiate."""

        def one(dense: Any, q: Any, k: Any, v: Any, segments: Any) -> Any:
            return self._kernel(q, k, dense)(q, k, v, segments)

        return self._over_batch(one, q, k, v, rest)[..., : v.shape[-1]]

    def forward(self, q: Any, k: Any, v: Any, *rest: Any) -> list[Any]:
        def one(dense: Any, q: Any, k: Any, v: Any, segments: Any) -> Any:
            return self._kernel(q, k, dense, save_residuals=True)(q, k, v, segments)

        output, (log_sum,) = self._over_batch(one, q, k, v, rest)
        if self.mask or (self.window and q.shape[2] > k.shape[2]):
            # The kernel divides by zero where it skips every block of a query.
            output = jnp.where(jnp.isneginf(log_sum)[..., None], 0, output)
            log_sum = jnp.maximum(log_sum, kernels.DEFAULT_MASK_VALUE)
        return [output[..., : v.shape[-1]], log_sum]

    def backward(self, q: Any, k: Any, v: Any, *rest: Any) -> list[Any]:
        def one(dense: Any, q: Any, k: Any, v: Any, segments: Any, *given: Any) -> Any:
            output, log_sum, grad = given
            kernel = self._kernel(q, k, dense)
            log_sum = jnp.maximum(log_sum, kernels.DEFAULT_MASK_VALUE)
            infos = _flat_blocks(kernel.dq_mask_info), _flat_blocks(kernel.dkv_mask_info)
            saved = (q, k, v, segments, None, _padded(output), log_sum, *infos)
            # jax.vjp would run the forward kernel again, so this calls the rule behind it.
            gradients = kernels._splash_attention_bwd(**kernel.kwargs, res=saved, do=_padded(grad))
            return gradients[3:6]

        dq, dk, dv = self._over_batch(one, q, k, v, rest)
        features = q.shape[-1]
        return [self._scaled(dq[..., :features]), dk[..., :features], dv[..., : v.shape[-1]]]


def _flat_blocks(info: Any) -> Any:
    if info is None or (blocks := info.partial_mask_blocks) is None:
        return info
    return info._replace(partial_mask_blocks=blocks.reshape(-1, *blocks.shape[-2:]))
