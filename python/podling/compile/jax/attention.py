"""torch_xla's flash and splash attention, served by Podling's attention op."""

import ast
import dataclasses
import json
from typing import Any, ClassVar

import torch

from podling.compile.jax import calling, kernels, targets
from podling.runtime import ranks
from podling.runtime.devices import require_xla
from podling.spmd import manual_sharding, sharding
from podling.spmd.mesh import Mesh, PartitionSpec, get_global_mesh

Tensor = torch.Tensor


def attend(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float, soft_cap: float | None
) -> Tensor:
    """Attention under a boolean mask. With a cap on the scores it holds all of them."""
    if soft_cap is None:
        return torch.ops.podling.attention(q, k, v, visible, scale=scale)[0]
    k, v = (it.repeat_interleave(q.shape[1] // k.shape[1], 1) for it in (k, v))
    scores = torch.tanh(q.float() @ k.float().mT * (scale / soft_cap)) * soft_cap
    if visible is None:
        return scores.softmax(-1).to(v.dtype) @ v
    weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1)
    return (weights * visible).to(v.dtype) @ v


def _split(op: str, x: Tensor, mesh: Mesh | None, spec: PartitionSpec | None) -> Tensor:
    if mesh is None or not spec:
        return x
    mesh.sharding(op, spec)
    # A clone, so that the caller's tensor keeps its mark.
    return sharding.mark_sharding_with_gradients(x.clone(), mesh, spec)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    sm_scale: float = 1.0,
    *,
    ab: Tensor | None = None,
    partition_spec: PartitionSpec | None = None,
    mesh: Mesh | None = None,
) -> Tensor:
    """softmax((q k^T + ab) * sm_scale) v, for [batch, heads, length, features] with one or two
    batch dimensions."""
    op = "flash_attention"
    require_xla(op, q, k, v, *(it for it in (q_segment_ids, kv_segment_ids, ab) if it is not None))
    if not q.dim() == k.dim() == v.dim() or q.dim() not in (4, 5):
        raise ValueError(
            f"{op}: expected [batch, heads, length, features], but got the shapes "
            f"{[list(it.shape) for it in (q, k, v)]}."
        )
    if (q_segment_ids is None) != (kv_segment_ids is None):
        raise ValueError(f"{op}: give both q_segment_ids and kv_segment_ids, or neither.")
    mesh = mesh or get_global_mesh()
    if partition_spec and mesh is None:
        raise ValueError(f"{op}: a partition_spec needs a mesh. Pass it, or call set_global_mesh.")
    batch = q.shape[:-3]
    q, k, v = (_split(op, it, mesh, partition_spec).flatten(0, -4) for it in (q, k, v))
    if ab is not None:
        ab = (ab * sm_scale).to(q.dtype)
        ab = ab.expand(*batch, -1, -1, -1).flatten(0, 1) if len(batch) > 1 else ab
    ids = [it if it is None else it.flatten(0, -2).int() for it in (q_segment_ids, kv_segment_ids)]
    output = torch.ops.podling.attention(q, k, v, ab, *ids, bool(causal), scale=sm_scale)[0]
    return _split(op, output.unflatten(0, batch), mesh, partition_spec)


class FlashAttention:
    """`flash_attention` with positional arguments."""

    # Programs write their block sizes here. Podling chooses its own.
    DEFAULT_BLOCK_SIZES: ClassVar[dict[str, int]] = {}

    @staticmethod
    def apply(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool,
        q_segment_ids: Tensor | None,
        kv_segment_ids: Tensor | None,
        sm_scale: float,
        ab: Tensor | None,
        partition_spec: PartitionSpec | None,
        mesh: Mesh | None,
    ) -> Tensor:
        positional = q, k, v, causal, q_segment_ids, kv_segment_ids, sm_scale
        return flash_attention(*positional, ab=ab, partition_spec=partition_spec, mesh=mesh)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


@dataclasses.dataclass(frozen=True)
class SplashAttentionConfig:
    """`mesh` is `str(mesh)`. The `sa_` fields are accepted; Podling chooses blocks and layouts."""

    sa_block_q: int = 2048
    sa_block_kv: int = 2048
    sa_block_kv_compute: int = 2048
    sa_block_q_dkv: int = 2048
    sa_block_kv_dkv: int = 2048
    sa_block_kv_dkv_compute: int = 2048
    sa_block_q_dq: int = 2048
    sa_block_kv_dq: int = 2048
    sa_use_fused_bwd_kernel: bool = True
    sa_q_layout: str = "HEAD_DIM_MINOR"
    sa_k_layout: str = "HEAD_DIM_MINOR"
    sa_v_layout: str = "HEAD_DIM_MINOR"
    mesh: str | None = None
    qkv_partition_spec: PartitionSpec = (("data", "fsdp"), None, None, None)
    segment_ids_partition_spec: PartitionSpec = (("data", "fsdp"), None)
    attentiontype_local_sliding: bool = False
    slide_window_size: int | None = None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, data: str) -> "SplashAttentionConfig":
        return cls(**{name: _frozen(value) for name, value in json.loads(data).items()})


def _mesh_of(text: str | None) -> Mesh | None:
    if text in (None, "None") or not ranks.is_spmd():
        return None
    return Mesh(*ast.literal_eval(str(text).removeprefix("Mesh")))


def _visible(
    q: Tensor, k: Tensor, ids: Tensor | None, causal: bool, reach: int | None
) -> Tensor | None:
    queries, keys = (torch.arange(it.shape[2], dtype=torch.int32, device=q.device) for it in (q, k))
    distance = queries[:, None] - keys
    visible = distance >= 0 if causal else None
    for rule in (
        None if reach is None else distance.abs() <= reach,
        None if ids is None else ids[:, None, :, None] == ids[:, None, None, :],
    ):
        if rule is not None:
            visible = rule if visible is None else visible & rule
    return visible


def _has_kernel(*operands: Tensor) -> bool:
    names = {torch.bfloat16: "bf16", torch.float32: "f32"}
    types = [(names.get(it.dtype, "other"), it.shape) for it in operands]
    target = targets.current()
    return target.platform == "tpu" and not kernels.unsupported_reason("attention", types, target)


def _capped_kernel(*operands: Any, causal: bool, window: int, soft_cap: float) -> Any:
    from podling.compile.jax.splash import Splash

    generation, segments = targets.current().tpu_generation, len(operands) > 3
    return Splash(generation, 1.0, causal, window, segments, False, soft_cap).output(*operands)


def _capped_on_shards(
    operands: list[Tensor], mesh: Mesh | None, spec: PartitionSpec, **options: Any
) -> Tensor:
    if mesh is None:
        return calling.call("splash_attention", _capped_kernel, operands, options)
    spec = (*spec[:2], None, None)  # the kernel needs whole sequences
    local = [
        manual_sharding.to_local(it, mesh, spec if it.dim() == 4 else (spec[0], None))
        for it in operands
    ]
    output = calling.call("splash_attention", _capped_kernel, local, options)
    return manual_sharding.to_global(output, mesh, spec)


def splash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    config: str,
    decoder_segment_ids: Tensor | None = None,
    causal: bool = True,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """softmax(q k^T) v: scale `q` first. `config` is a `SplashAttentionConfig.to_json()`."""
    op = "splash_attention"
    require_xla(op, q, k, v)
    settings = SplashAttentionConfig.from_json(config)
    mesh, spec = _mesh_of(settings.mesh), settings.qkv_partition_spec
    reach = settings.slide_window_size if settings.attentiontype_local_sliding else None
    if settings.attentiontype_local_sliding and reach is None:
        raise ValueError(f"{op}: attentiontype_local_sliding needs a slide_window_size.")
    ids = decoder_segment_ids
    ids = ids.int() if ids is not None and ids.dim() else None
    q, k, v = (_split(op, it, mesh, spec) for it in (q, k, v))
    window = 0 if reach is None else reach + 1
    needs_mask = reach is not None and not causal
    if not needs_mask and attn_logits_soft_cap is None:
        output = torch.ops.podling.attention(q, k, v, None, ids, ids, causal, window, scale=1.0)[0]
    elif not needs_mask and _has_kernel(q, k, v):
        operands = [q, k, v] if ids is None else [q, k, v, ids, ids]
        output = _capped_on_shards(
            operands, mesh, spec, causal=causal, window=window, soft_cap=attn_logits_soft_cap
        )
    else:
        output = attend(q, k, v, _visible(q, k, ids, causal, reach), 1.0, attn_logits_soft_cap)
    return _split(op, output, mesh, spec)
