"""Changes to other libraries that refuse or mistreat the device, made when they are imported."""

import functools
import sys
from typing import Any

import torch

from podling import _engine
from podling.data import device_loader
from podling.distributed import exchange
from podling.integrations import (
    framework_devices,
    framework_precision,
    import_hooks,
    transformers_generate,
    transformers_masks,
)
from podling.integrations.import_hooks import on_import, wrap
from podling.runtime import ranks
from podling.spmd import fsdp


def _let_kernels_pass_xla(module: Any) -> None:
    # Transformers looks for hub kernels in train() and eval(), and raises for a device that it does
    # not know. Past this check it finds none for xla, and keeps the model's own layers.
    validate = module._validate_device_type
    module._validate_device_type = lambda kind: None if kind == "xla" else validate(kind)


def _keep_accelerate_loaders_in_step(module: Any) -> None:
    # gather_for_metrics and accumulate ask the inner loader whether this batch is its last. Read
    # ahead by a thread, it would say so at the wrong batch, and samples would be lost or repeated.
    if sys.modules["accelerate.utils.imports"]._torch_xla_available:
        module.MpDeviceLoaderWrapper.__bases__ = (device_loader.InStepLoader,)


def _shard_transformers_models_in_place(module: Any) -> None:
    # Trainer creates no optimizer for a model that FSDPv2 has wrapped, and would save it under the
    # wrappers' names, which neither resuming nor from_pretrained reads.
    def shard(original: Any, model: Any, *arguments: Any, **options: Any) -> Any:
        if not getattr(model, "_is_sharded_in_place", False):  # train() may be called again
            model = fsdp.dissolve(original(model, *arguments, **options))
            model._is_sharded_in_place = True
        return model

    wrap(module, "wrap_model_xla_fsdp", shard)


def _generate_in_few_programs(module: Any) -> None:
    if not hasattr(module, "move_to_device"):  # older releases need the ids on the model's device
        raise AttributeError("its generate takes no ids on the host")
    wrap(module.GenerationMixin, "generate", transformers_generate.generate)


def _keep_transformers_masks_structured(module: Any) -> None:
    masks = module.AttentionMaskInterface
    masks.register("sdpa", functools.partial(transformers_masks.sdpa_mask, masks()["sdpa"]))
    wrap(module, "find_packed_sequence_indices", transformers_masks.find_packed_sequence_indices)


def _keep_transformers_keys_grouped(module: Any) -> None:
    wrap(module, "use_gqa_in_sdpa", transformers_masks.use_gqa_in_sdpa)


def _broadcast_lightning_objects_on_host(module: Any) -> None:
    # Lightning makes each replica's own object a tensor, and broadcasts among tensors of unequal
    # lengths, which no device can do.
    def broadcast(original: Any, strategy: Any, obj: Any, src: int = 0) -> Any:
        if torch.is_tensor(obj) or not strategy._launched:
            return original(strategy, obj, src)
        sent = obj if ranks.global_ordinal() == src else None
        return exchange.mesh_reduce("broadcast", sent, lambda objects: objects[src])

    wrap(module.XLAStrategy, "broadcast", broadcast)


@functools.total_ordering
class _ThreadsRank:
    """A number that is each replica's own."""

    def __index__(self) -> int:
        return ranks.global_ordinal()

    def __eq__(self, other: object) -> bool:
        return int(self) == other

    def __lt__(self, other: int) -> bool:
        return int(self) < other

    def __repr__(self) -> str:
        return str(int(self))


def _give_lightning_threads_their_ranks(module: Any) -> None:
    # Lightning keeps one rank for a process. Unless replica 0 set it last, none would log or save.
    def set_up(original: Any, strategy: Any) -> None:
        original(strategy)
        if len(_engine.local_devices()) > 1:
            module.rank_zero_only.rank = _ThreadsRank()

    is_trainers = "setup_distributed" in vars(module.XLAStrategy)
    wrap(module.XLAStrategy, "setup_distributed" if is_trainers else "setup_environment", set_up)


_LIGHTNINGS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")

_CHANGES: list[tuple[str, import_hooks.Change]] = [
    ("accelerate.accelerator", framework_precision.let_accelerate_autocast),
    ("accelerate.data_loader", _keep_accelerate_loaders_in_step),
    ("accelerate.utils.imports", framework_devices.offer_xla_if_wanted),
    ("accelerate.utils.launch", framework_precision.launch_accelerate_with_autocast),
    ("accelerate.state", framework_devices.mend_accelerate_state),
    ("accelerate.state", framework_precision.keep_accelerate_from_narrowing),
    ("composer.core.precision", framework_precision.let_composer_autocast),
    ("diffusers.utils.import_utils", framework_devices.keep_pipelines_off_xla),
    ("kernels._internals.layer.kernelize", _let_kernels_pass_xla),
    ("transformers.generation.utils", _generate_in_few_programs),
    ("transformers.integrations.sdpa_attention", _keep_transformers_keys_grouped),
    ("transformers.integrations.tpu", _shard_transformers_models_in_place),
    ("transformers.masking_utils", _keep_transformers_masks_structured),
    ("transformers.utils.import_utils", framework_devices.offer_xla_if_wanted),
    *(
        (f"{it}.plugins.precision.xla", framework_precision.convert_in_lightning)
        for it in _LIGHTNINGS
    ),
    *((f"{it}.strategies.xla", _broadcast_lightning_objects_on_host) for it in _LIGHTNINGS),
    *((f"{it}.strategies.xla", _give_lightning_threads_their_ranks) for it in _LIGHTNINGS),
]


def adapt() -> None:
    import_hooks.install()
    for name, change in _CHANGES:
        on_import(name, change)
