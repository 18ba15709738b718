"""The location that an FX node's ops get in an export."""

import json
import operator
from collections.abc import Iterator

from torch.fx import GraphModule, Node


def is_mark(node: Node) -> bool:
    return str(node.target) == "xla.write_mlir_debuginfo.default"


def marks_in(module: GraphModule) -> list[Node]:
    """Also those of its branches and loops."""
    graphs = [it.graph for it in module.modules() if isinstance(it, GraphModule)]
    return [node for graph in graphs for node in graph.nodes if is_mark(node)]


def _marks_on(node: Node) -> Iterator[Node]:
    if is_mark(node):
        yield node
    for user in node.users:
        if is_mark(user) or user.target is operator.getitem:
            yield from _marks_on(user)


def of(node: Node, with_metadata: bool) -> str:
    marks = list(_marks_on(node))
    # The ops within a branch or a loop have its location.
    for it in node.all_input_nodes:
        if it.op == "get_attr":
            body = operator.attrgetter(str(it.target))(node.graph.owning_module)
            marks += marks_in(body) if isinstance(body, GraphModule) else []
    if marks or not with_metadata:
        return "\n".join(dict.fromkeys(str(it.args[1]) for it in marks))
    modules = node.meta.get("nn_module_stack", {}).values()
    return json.dumps(
        {"name": node.name, "stack_trace": node.stack_trace, "nn_module_stack": list(modules)},
        default=str,
    )
