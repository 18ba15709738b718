"""`torch.compile` on xla. A graph's ops are recorded once, and replayed into their step."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint

from podling import _engine
from podling.compile import regions
from podling.compile.replay.graphs import replaying
from podling.runtime.devices import is_xla

_aten = torch.ops.aten


def _is_for_training(graph: torch.fx.Graph) -> bool:
    # AOTAutograd names the inputs of its forward and backward graphs so.
    inputs = graph.find_nodes(op="placeholder")
    return any(node.name.startswith(("primals_", "tangents_")) for node in inputs)


def _views_to_reshapes(module: torch.fx.GraphModule) -> None:
    # Tracing chose between a view and a copy by the strides that it expected, not the real ones.
    for node in module.graph.nodes:
        if node.target in (_aten.view.default, _aten._unsafe_view.default):
            node.target = _aten.reshape.default
    module.recompile()


def _checkpoint(body: torch.fx.GraphModule, *args: Any, **options: Any) -> Any:
    options |= {"use_reentrant": False}
    if context_fn := body.meta.get("_checkpoint_context_fn"):
        options["context_fn"] = context_fn
    return torch.utils.checkpoint.checkpoint(body, *args, **options)


def _restore_checkpoints(module: torch.fx.GraphModule) -> None:
    # Dynamo's form of a checkpoint leaves it to Inductor to draw the same random numbers again.
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.nodes:
                if getattr(node.target, "__name__", None) == "tag_activation_checkpoint":
                    node.target = _checkpoint
            part.recompile()


def extract_compiled_graph(
    xla_model: torch.fx.GraphModule, xla_args: Sequence[Any]
) -> Callable[..., Any]:
    """A function that runs the graph, for any arguments that suit it."""
    _views_to_reshapes(xla_model)
    _restore_checkpoints(xla_model)
    for_training = _is_for_training(xla_model.graph)
    forward = replaying(xla_model)
    as_one_program = regions.compile(forward, name="torch.compile")
    last_tapes: dict[int, int] = {}

    def run(*args: Any) -> Any:
        if regions.is_eager_mode():
            return as_one_program(*args)
        device = _engine.current_device()
        if for_training:
            _engine.begin_step()  # autograd records none of the graph's ops, so none would
        elif last_tapes.get(device) == _engine.position(device)[0] and not regions.inside():
            # Inference has no optimizer to end its steps, so the next call does.
            trains = torch.is_grad_enabled() and any(is_xla(x) and x.requires_grad for x in args)
            if not trains:
                _engine.flush()
        outputs = forward(*args)
        last_tapes[device] = _engine.position(device)[0]
        return outputs

    return run
