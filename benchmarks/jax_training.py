"""A workload as one jitted step, with the network written in JAX or converted by torchax."""

import functools
import importlib.metadata
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_models
from jax_models import State
from workloads import LEARNING_RATE, MOMENTUM, Workload

Network = Callable[[State, Array], Array]


def through_torchax(model: torch.nn.Module) -> Network:
    env = importlib.import_module("torchax").default_env()

    def network(state: State, x: Array) -> Array:
        tensors, inputs = env.j2t_iso((state, x))
        with env:
            logits = torch.func.functional_call(model, tensors, inputs, tie_weights=False)
        state.update(env.t2j_iso(tensors))
        return env.t2j_iso(logits)

    return network


def update(optimizer: str, count: Array, x: Array, grad: Array, moments: Any) -> tuple[Array, Any]:
    if optimizer == "SGD":
        velocity = MOMENTUM * moments[0] + grad
        return x - LEARNING_RATE * velocity, [velocity]
    mean, square = 0.9 * moments[0] + 0.1 * grad, 0.999 * moments[1] + 0.001 * grad * grad
    change = mean / (1 - 0.9**count) / (jnp.sqrt(square / (1 - 0.999**count)) + 1e-8)
    return x - LEARNING_RATE * (change + 0.01 * x), [mean, square]


def step(network: Network, optimizer: str | None, state: Any, x: Array, y: Array) -> Any:
    parameters, buffers, moments, count = state

    def loss_of(parameters: State) -> tuple[Array, State]:
        tensors = parameters | buffers
        logs = jax.nn.log_softmax(network(tensors, x))
        loss = -jnp.take_along_axis(logs, y[:, None], 1).mean()
        return loss, {name: tensors[name] for name in buffers}

    if optimizer is None:
        loss, buffers = loss_of(parameters)
        return (parameters, buffers, moments, count), loss
    (loss, buffers), grads = jax.value_and_grad(loss_of, has_aux=True)(parameters)
    for name, grad in grads.items():
        parameters[name], moments[name] = update(
            optimizer, count + 1, parameters[name], grad, moments[name]
        )
    return (parameters, buffers, moments, count + 1), loss


class JaxTraining:
    def __init__(self, name: str, workload: Workload, backend: str, model: torch.nn.Module) -> None:
        self.version = f"jax {jax.__version__}"
        self._mesh = Mesh(np.array(jax.devices()), ("fsdp",))
        network: Network = getattr(jax_models, name)
        convert: Callable[[str, np.ndarray], np.ndarray] = jax_models.from_pytorch
        if backend == "torchax":
            self.version = f"torchax {importlib.metadata.version('torchax')}, {self.version}"
            network, convert = through_torchax(model), lambda _, array: array

        arrays = {key: convert(key, x.numpy()) for key, x in model.state_dict().items()}
        moment_count = {"AdamW": 2, "SGD": 1, None: 0}[workload.optimizer]
        parameters = {key: arrays.pop(key) for key, _ in model.named_parameters()}
        moments = {key: [np.zeros_like(x)] * moment_count for key, x in parameters.items()}
        self._state = jax.tree.map(self._put, (parameters, arrays, moments, np.zeros((), "f")))
        model.to("meta")
        rows = NamedSharding(self._mesh, PartitionSpec("fsdp"))
        self._batches = itertools.cycle(
            [jax.device_put((x.numpy(), y.numpy()), rows) for x, y in workload.batches(torch.float)]
        )
        self._step = jax.jit(
            functools.partial(step, network, workload.optimizer),
            donate_argnums=0,
            out_shardings=(jax.tree.map(lambda x: x.sharding, self._state), None),
        )

    def _put(self, array: np.ndarray) -> Array:
        """Split along its largest dimension that divides."""
        sizes = [size if size % self._mesh.size == 0 else 0 for size in array.shape]
        spec = [None] * sizes.index(max(sizes)) + ["fsdp"] if any(sizes) else []
        return jax.device_put(array.copy(), NamedSharding(self._mesh, PartitionSpec(*spec)))

    def record(self) -> None:
        self._state, self._loss = self._step(self._state, *next(self._batches))

    def sync(self) -> None:
        pass

    def finish(self) -> float:
        jax.block_until_ready(self._state)
        return float(self._loss)

    def gradient_norms(self) -> list[float]:
        return []  # a step returns none; its next loss checks them

    def compiles(self) -> int:
        return self._step._cache_size()  # type: ignore[attr-defined]

    def fallbacks(self) -> list[str]:
        return []
