"""The CPU, playing a small H100. It runs the programs that a GPU would get, with each cuDNN call
replaced by the formula that cuDNN documents, read from that call's own configuration."""

import functools
import json
import weakref

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir
from jaxlib import _jax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from podling import _engine
from podling.compile.jax import linking
from podling.runtime import jaxlib, plugins

MEMORY_BYTES = 16 << 20  # so logits are large from 256 KiB on


def custom_calls(module, prefix="__cudnn"):
    found = (op for op in linking.operations(module.operation) if "custom_call" in op.name)
    return [op for op in found if op.attributes["call_target_name"].value.startswith(prefix)]


def parse(text):
    return ir.Module.parse(text, mlir.make_ir_context())


def _cudnn(name, config, *operands):
    is_backward, dtype = "Backward" in name, operands[0].dtype
    q, k, v, *rest = (it.astype(jnp.float32) for it in operands)
    groups = q.shape[2] // k.shape[2]
    k, v = (jnp.repeat(it, groups, 2) for it in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * config["fmha_scale"]
    assert config["intermediate_tensor_shape"]["dimensions"] == [*map(str, scores.shape)]
    if "Bias" in name:
        scores += rest.pop(2 if is_backward else 0)
    distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(k.shape[1])
    if config["mask_type"] == "CAUSAL":
        window = config["sliding_window_length"] or q.shape[1]
        scores = jnp.where((distance >= 0) & (distance < window), scores, -jnp.inf)
    workspace = jnp.zeros(0, jnp.uint8)
    if not is_backward:
        output = jnp.einsum("bhqk,bkhd->bhqd", jax.nn.softmax(scores), v)
        return output.astype(dtype), jax.nn.logsumexp(scores, -1), workspace

    log_sum, grad, output = rest
    weights = jnp.exp(scores - log_sum[..., None])
    expected = jnp.einsum("bqhd,bqhd->bhq", grad, output)[..., None]
    slopes = weights * (jnp.einsum("bqhd,bkhd->bhqk", grad, v) - expected) * config["fmha_scale"]
    dk, dv = (jnp.einsum("bhqk,bqhd->bhkd", *pair) for pair in ((slopes, q), (weights, grad)))
    dk, dv = (it.reshape(len(it), -1, groups, *it.shape[2:]).sum(2) for it in (dk, dv))
    dq = jnp.einsum("bhqk,bkhd->bhqd", slopes, k)
    return dq.astype(dtype), dk.astype(dtype), dv.astype(dtype), workspace


def _with_formulas(text):
    module, known = (
        parse(text.replace('memory_kind = "pinned_host"', 'memory_kind = "device"')),
        set(),
    )
    dtypes = {"bf16": jnp.bfloat16, "f16": np.float16, "f32": np.float32}
    with module.context, ir.Location.unknown():
        for op in custom_calls(module, "annotate_device_placement"):
            op.results[0].replace_all_uses_with(op.operands[0])
            op.erase()
        for op in custom_calls(module):
            config = json.loads(op.attributes["backend_config"].value)["cudnn_fmha_backend_config"]
            formula = functools.partial(_cudnn, op.attributes["call_target_name"].value, config)
            types = [(it.type.shape, dtypes[str(it.type.element_type)]) for it in op.operands]
            lowered = jax.jit(formula).lower(*(jax.ShapeDtypeStruct(*it) for it in types))
            name, functions = linking.private_functions(lowered.compiler_ir())
            if name not in known:
                known.add(name)
                holder = ir.Module.parse(functions)
                for function in list(holder.body):
                    module.body.append(function)
            with ir.InsertionPoint(op):
                call = func.CallOp([it.type for it in op.results], name, list(op.operands))
            for old, new in zip(op.results, call.results, strict=True):
                old.replace_all_uses_with(new)
            op.erase()
        return str(module)


def _checking_memories(run, signature, on_host):
    """As PJRT does, it refuses an argument from another memory than the program says."""

    def checked(arguments, keep):
        found = [id(shards[0]) in on_host for shards in arguments]
        assert found == [it.on_host for it in signature.arguments]
        results = run(arguments, keep)
        for shards, result in zip(results, signature.results, strict=True):
            if result.on_host:
                on_host[id(shards[0])] = shards[0]
        return results

    return checked


class Client(jaxlib.Client):
    platform = "cuda"
    compiler_version = ""
    memory_bytes = MEMORY_BYTES
    process_index = 0
    has_cudnn = True

    def __init__(self):
        self._client = _jax.get_tfrt_cpu_client(num_devices=plugins.cpu_count())
        self._on_host = weakref.WeakValueDictionary()
        self._local = self._client.local_devices()
        self._by_id = {device.id: device for device in self._local}
        self.local_devices = self.global_devices = [
            _engine.DeviceInfo(id, 0, "H100", {"compute_capability": "9.0"}) for id in self._by_id
        ]

    def compile(self, module, options, device_ids, signature):
        if "__cudnn" in module and not self.has_cudnn:
            raise RuntimeError("No execution plans support the graph.")
        executable = super().compile(_with_formulas(module), options, device_ids, signature)
        self.last_hlo = executable._loaded.hlo_modules()[0].to_string()
        executable.run = _checking_memories(executable.run, signature, self._on_host)
        return executable


@functools.cache
def start():
    """Before anything else uses a device."""
    client = Client()
    plugins.choose = lambda: client
    assert _engine.target().platform == "cuda"
    return client
