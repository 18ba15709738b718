"""Every change that Podling makes to PyTorch's Python code, each where PyTorch offers no hook."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _foreach_utils

from podling import _engine
from podling.checkpoint import torch_save
from podling.compile import dynamo
from podling.distributed import thread_generators
from podling.integrations import flex_attention, pytorch_optimizers, pytorch_storage
from podling.integrations.import_hooks import on_import
from podling.runtime.devices import devices as xla_devices
from podling.runtime.devices import is_xla


def _replace(original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Rebind a function in each module of torch that has imported it by name."""
    functools.update_wrapper(replacement, original)
    for name, module in list(sys.modules.items()):
        in_torch = name.partition(".")[0] == "torch"
        if in_torch and getattr(module, "__dict__", {}).get(original.__name__) is original:
            setattr(module, original.__name__, replacement)


def _list_xla_in(devices: Callable[[], list[str]]) -> None:
    _replace(devices, lambda: [*devices(), "xla"])


def _seed_xla_with_torch() -> None:
    # torch.manual_seed and torch.seed call this for the one backend that is built out of tree.
    seed_custom_device = torch.random._seed_custom_device

    def seed_devices(seed: int) -> None:
        seed_custom_device(seed)
        _engine.seed_all(int(seed) % 2**64)
        thread_generators.seed_other_threads(seed)

    _replace(seed_custom_device, seed_devices)


def _adapt_optimizers() -> None:
    # Optimizers take their foreach, fused and capturable forms only on the devices of these lists.
    _list_xla_in(_foreach_utils._get_foreach_kernels_supported_devices)
    _list_xla_in(_foreach_utils._get_fused_kernels_supported_devices)
    capturable = sys.modules["torch.optim.optimizer"]._get_capturable_supported_devices
    _replace(capturable, lambda supports_xla=True: capturable(True))

    for module, adapt in (
        ("asgd", pytorch_optimizers.asgd),
        ("nadam", pytorch_optimizers.nadam),
        ("_adafactor", pytorch_optimizers.adafactor),
    ):
        original = getattr(sys.modules[f"torch.optim.{module}"], adapt.__name__)
        _replace(original, adapt(original))


def _fork_xla_rng_by_default() -> None:
    # fork_rng defaults to PyTorch's accelerator, which xla cannot be.
    fork_rng = torch.random.fork_rng

    def fork(devices: Any = None, *arguments: Any, **keywords: Any) -> Any:
        named = keywords.get("device_type") or len(arguments) > 3
        if not named and _engine.started() and not torch.cuda.is_initialized():
            keywords["device_type"] = "xla"
            devices = xla_devices() if devices is None else devices
        return fork_rng(devices, *arguments, **keywords)

    _replace(fork_rng, fork)


def _unlist_xla_in(function: Callable[..., Any]) -> None:
    """Take "xla" out of the list of devices that is written in `function`."""
    constants = list(function.__code__.co_consts)
    (at,) = (i for i, item in enumerate(constants) if isinstance(item, tuple) and "xla" in item)
    constants[at] = tuple(device for device in constants[at] if device != "xla")
    function.__code__ = function.__code__.replace(co_consts=tuple(constants))


def _shard_loaded_optimizer_state() -> None:
    # Optimizer.load_state_dict makes new tensors, which would be replicated.
    load = torch.optim.Optimizer._process_value_according_to_param_policy

    def load_sharded(param: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        value = load(param, *args, **kwargs)
        sharding = _engine.sharding_of(param)
        if sharding and is_xla(value) and value.shape == param.shape:
            _engine.mark_sharding(value, sharding)
        return value

    torch.optim.Optimizer._process_value_according_to_param_policy = staticmethod(load_sharded)  # type: ignore[assignment, method-assign]


@functools.cache
def run_backward_on_callers_thread() -> None:
    """For the start of the runtime. Autograd makes its threads for devices at the first backward
    pass, and has none for xla if that came earlier. Recording needs none."""
    run = torch.autograd.graph._engine_run_backward

    def run_here(*arguments: Any, **keywords: Any) -> Any:
        with torch.autograd.set_multithreading_enabled(False):
            return run(*arguments, **keywords)

    for module in (torch.autograd, torch.autograd.graph):
        module._engine_run_backward = functools.wraps(run)(run_here)  # type: ignore[attr-defined]


def _adapt_compile() -> None:
    # Inductor, the default backend, generates no code for xla.
    inductor = torch._TorchCompileInductorWrapper.__call__

    @functools.wraps(inductor)
    def compile_graph(backend: Any, module: Any, inputs: Any, **options: Any) -> Any:
        if dynamo.uses_xla(module):
            return dynamo.extract_compiled_graph(module, inputs)
        return inductor(backend, module, inputs, **options)

    torch._TorchCompileInductorWrapper.__call__ = compile_graph  # type: ignore[assignment, method-assign]

    # Tracing would take "xla" and "xla:0" for two devices, and refuse to mix their tensors.
    new = FakeTensor.__new__

    def new_with_index(*arguments: Any, **keywords: Any) -> FakeTensor:
        tensor = new(*arguments, **keywords)
        if tensor.fake_device.type == "xla" and tensor.fake_device.index is None:
            tensor.fake_device = torch.device("xla", _engine.current_device())
        return tensor

    FakeTensor.__new__ = staticmethod(new_with_index)  # type: ignore[assignment, method-assign]


def apply() -> None:
    _adapt_compile()
    dynamo.recompute_random_ops()
    _shard_loaded_optimizer_state()
    _adapt_optimizers()
    _replace(torch.save, torch_save.checking_first(torch.save))
    _seed_xla_with_torch()
    _fork_xla_rng_by_default()
    # These take xla tensors to have no storage, so copies and files would lose what tensors share.
    _unlist_xla_in(torch.Tensor.__deepcopy__)
    _unlist_xla_in(torch.Tensor._reduce_ex_internal)
    pytorch_storage.patch()
    on_import("torch.nn.attention.flex_attention", flex_attention.install)
