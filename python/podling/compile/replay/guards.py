"""The Python state that a function can read, whose change would make its recording stale."""

import contextlib
import contextvars
import functools
import gc
import itertools
import operator
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import torch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from podling import _engine
from podling.compile.replay import native
from podling.compile.replay.bytecode import nested, reads_of
from podling.compile.replay.tracing import Access, Trace, access_of
from podling.job import stacks
from podling.runtime.devices import is_wrapper

PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_PLAIN = frozenset(PLAIN)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_CACHE = type(functools.cache(int))
# Their state is the objects that they hold.
_HOLDERS: tuple[Any, ...] = (
    MethodType,
    BuiltinFunctionType,
    MethodWrapperType,
    functools.partial,
    _CACHE,
    property,
    staticmethod,
    classmethod,
    slice,
    MappingProxyType,
    operator.itemgetter,
    *map(type, ({}.keys(), {}.values(), {}.items())),
)
# These find a step's weights and optimizer before its first call has been traced.
_FIRST_NAMES = (
    "forward",
    "__call__",
    "__wrapped__",
    "_modules",
    "_parameters",
    "_buffers",
    "state",
)
# The counter of PyTorch's hooks, and what describes code.
_UNREAD = frozenset({"next_id", "__annotations__", "__dataclass_fields__", "__dict__"})
# Checking more would take longer than most steps do in Python.
_MOST_ITEMS, _MOST_BYTES = 1 << 17, 16 << 20


def _modes() -> tuple[Any, ...]:
    """What PyTorch calls back on this thread."""
    modes = torch.overrides._get_current_function_mode_stack() + _get_current_dispatch_mode_stack()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks, *(str(it.device) if type(it) is DeviceContext else it for it in modes)


def _is_core(name: object) -> bool:
    library = str(name).partition(".")[0]
    return library in sys.stdlib_module_names or library in ("torch", "numpy", "pybind11_builtins")


def _join(label: str, key: Any) -> str:
    if type(key) not in (str, int) or key in ("_modules", "_parameters", "_buffers"):
        return label
    return f"{label}.{key}" if label else str(key)


@dataclass
class _Attributes:
    """Those of an object, a class or a module."""

    values: dict[str, Any]
    label: str
    access: Access
    owner: Any
    followed: set[str] = field(default_factory=set)


@dataclass
class _Items:
    """The few entries that count in the dict of a module or a class."""

    values: dict[str, Any]
    label: str
    names: set[str] = field(default_factory=set)
    with_length: bool = False


class Guards:
    """Follows globals, closures, attributes and containers from `roots`, which have names, and from
    the functions of `traces`. Without a trace it follows all of the user's functions that it meets.

    An attribute counts only if that code could read it, so that a trainer's step counter does not
    stand in the way of replaying its method.
    """

    def __init__(self, roots: Iterable[tuple[str, Any]], traces: Sequence[Trace]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.optimizers: list[torch.optim.Optimizer] = []
        self.obstacle: str | None = None  # something that it reads and that has no guard
        self._snapshot = _engine.Snapshot()
        self._labels: list[str] = []
        self._bytes = 0
        self._seen: dict[int, tuple[Any, Access]] = {}
        self._queue: deque[tuple[Any, str, Access]] = deque()
        self._attributes: dict[int, _Attributes] = {}
        self._items: dict[int, _Items] = {}
        self._searched: set[tuple[int, int]] = set()
        self._reached: set[int] = set()  # the code of the functions that were found

        self._functions = {key: it for trace in traces for key, it in trace.functions.items()}
        self._settings = set().union(*(trace.settings for trace in traces))
        # Sorted, so that each object keeps the widest.
        self._access = dict(sorted(pair for trace in traces for pair in trace.access.items()))
        self._names = {Access.USERS: set(_FIRST_NAMES), Access.NAMED: set(_FIRST_NAMES)}
        self._ran = {id(code) for code, _ in self._functions.values()}

        for name, root in roots:
            self._follow(root, name, Access.USERS)
        self._watch_call(_modes, "a mode of PyTorch", Access.ALL)
        for getter in self._settings:
            with contextlib.suppress(TypeError, RuntimeError):  # it takes arguments
                if type(getter()) in _PLAIN:
                    self._watch_call(getter, f"torch._C.{getter.__name__}()", Access.USERS)
        for code, namespace in self._functions.values():
            self._visit_code(code, namespace)
        self._walk()
        for item in (*self._held_natively(), *(it for trace in traces for it in trace.receivers())):
            self._follow(item, type(item).__name__, Access.USERS)
        self._walk()
        for attributes in self._attributes.values():
            self._watch_attributes(attributes)
        for it in self._items.values():
            self._watch(self._snapshot.add_items, it.label, it.values, it.names, it.with_length)
        del self._attributes, self._items, self._searched, self._access, self._names

    def change(self) -> str | None:
        """The name of something that has changed since this was made."""
        found = self._snapshot.first_change()
        return found and _join(self._labels[found[0]], found[1])

    def cover(self, trace: Trace) -> bool:
        """Whether these guard all that the traced call can have read."""
        return (
            trace.functions.keys() <= self._functions.keys()
            and trace.settings <= self._settings
            and all(id(item) in self._seen for item in trace.receivers())
            and all(
                self._seen[key][1] >= access
                for key, access in trace.access.items()
                if key in self._seen
            )
        )

    def _held_natively(self) -> list[FunctionType]:
        """Closures that ran but were not found, such as a custom op's kernel."""
        codes = [code for code, _ in self._functions.values()]
        made = {id(inner) for code in codes for inner in nested(code)}
        missing = [
            code
            for code in codes
            if set(code.co_freevars) - {"__class__"} and not stacks.is_core(code)
            if id(code) not in made and id(code) not in self._reached
        ]
        return [it for it in missing and gc.get_referrers(*missing) if type(it) is FunctionType]

    def _follow(self, item: Any, label: str, access: Access) -> None:
        if type(item) in _PLAIN:
            return
        access = max(access, self._access.get(id(item), access))
        if id(item) not in self._seen or self._seen[id(item)][1] < access:
            self._queue.append((item, label, access))

    def _walk(self) -> None:
        while self._queue:
            while self._queue:
                item, label, access = self._queue.popleft()
                is_new = id(item) not in self._seen
                if is_new or self._seen[id(item)][1] < access:
                    self._seen[id(item)] = item, access
                    self._visit(item, label, access, is_new)
            for attributes in self._attributes.values():
                self._follow_attributes(attributes)

    def _watch(self, add: Callable[..., None], label: str, *arguments: Any) -> None:
        add(*arguments)
        self._labels.append(label)

    def _watch_call(self, function: Callable[[], Any], label: str, access: Access) -> None:
        self._watch(self._snapshot.add_call, label, function)
        with contextlib.suppress(AttributeError, LookupError):  # it is unset
            self._follow(function(), label, access)

    def _items_of(self, values: dict[str, Any], label: str) -> _Items:
        return self._items.setdefault(id(values), _Items(values, label))

    def _refuse(self, label: str, reason: str) -> None:
        self.obstacle = self.obstacle or f"can read `{label}`, {reason}"

    def _visit(self, item: Any, label: str, access: Access, is_new: bool) -> None:
        kind: Any = type(item)  # isinstance would ask the object for its __class__
        if issubclass(kind, ModuleType):
            return self._visit_module(item, label, access)
        if issubclass(kind, type):
            return self._visit_class(item, label, access)
        if kind is FunctionType:
            return self._visit_function(item, label, is_new)
        if item is sys.modules or native.is_irrelevant(item):
            return None
        if kind is _CACHE and _is_core(item.__module__):  # it holds nobody's settings
            return None
        if issubclass(kind, _CONTAINERS):
            self._visit_container(item, label, access, is_new)
        elif issubclass(kind, _HOLDERS):
            for part in gc.get_referents(item):
                is_self = kind is MethodType and part is item.__self__
                self._follow(
                    part, "self" if is_self else label, Access.USERS if is_self else access
                )
        elif issubclass(kind, weakref.ref):
            self._follow(weakref.ref.__call__(item), label, access)
        elif kind is contextvars.ContextVar:
            self._watch_call(item.get, label, access)
        elif issubclass(kind, torch.Tensor):
            if is_new:
                self._visit_tensor(item, label)
        elif is_new and (native.state_of(item) or not native.is_stateless(kind)):
            self._watch_state(item, label)
        has_attributes = native.is_mutable(kind) or kind.__dictoffset__ or kind is threading.local
        if has_attributes and kind is not OrderedDict:
            self._visit_object(item, label, access, is_new)

    def _watch_state(self, item: Any, label: str) -> None:
        if (state := native.state_of(item)) is None:
            return self._refuse(label, f"a {type(item).__name__} whose state cannot be checked")
        self._bytes += state[1]
        if self._bytes > _MOST_BYTES:
            return self._refuse(label, "which is too large to check at each call")
        return self._watch(self._snapshot.add_call, label, state[0])

    def _visit_tensor(self, tensor: torch.Tensor, label: str) -> None:
        if is_wrapper(tensor):
            self._refuse(label, f"a {type(tensor).__name__}")
            return
        self.tensors.append(tensor)
        if tensor.is_cpu:
            self._watch_state(tensor, label)
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks") * tensor.requires_grad:
            hooks = functools.partial(getattr(torch._C.TensorBase, name).__get__, tensor)
            self._watch_call(hooks, _join(label, name), Access.USERS)

    def _visit_container(self, container: Any, label: str, access: Access, is_new: bool) -> None:
        base: Any = next(base for base in _CONTAINERS if issubclass(type(container), base))
        if base.__len__(container) > _MOST_ITEMS:
            return self._refuse(label, "which is too large to check at each call")
        if is_new and base not in (tuple, frozenset):
            self._watch(self._snapshot.add, label, container)
        if is_new and type(container) is OrderedDict and len(container) > 1:
            self._watch(self._snapshot.add_call, label, functools.partial(tuple, container))
        items = dict.items(container) if base is dict else enumerate(base.__iter__(container))
        for key, item in list(items):
            self._follow(key, label, access)
            if type(item) not in _PLAIN:
                self._follow(item, _join(label, key), access)
        return None

    def _visit_object(self, item: Any, label: str, access: Access, is_new: bool) -> None:
        kind = type(item)
        self._follow(kind, kind.__name__, access)
        # A wrapper, such as Accelerate's, has no groups of its own.
        if is_new and issubclass(kind, torch.optim.Optimizer) and "param_groups" in vars(item):
            self._visit_optimizer(item, label)
        if is_new and not issubclass(kind, torch.Tensor):
            self._watch(self._snapshot.add_object, label, item)
        lookup = threading.local if issubclass(kind, threading.local) else object
        with contextlib.suppress(AttributeError):
            self._note_attributes(item, lookup.__getattribute__(item, "__dict__"), label, access)
        for base in filter(native.is_mutable, kind.__mro__):
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                is_read = access == Access.ALL or name in self._names[access]
                if is_read and type(slot) is MemberDescriptorType:
                    value = functools.partial(slot.__get__, item)
                    self._watch_call(value, _join(label, name), access)

    def _visit_optimizer(self, optimizer: torch.optim.Optimizer, label: str) -> None:
        self.optimizers.append(optimizer)
        for i, group in enumerate(optimizer.param_groups):
            self._seen[id(group)] = group, Access.ALL
            names, name = group.keys() - {"lr"}, f"{label}.param_groups.{i}"  # its rate may change
            self._watch(self._snapshot.add_names, name, group, names)
            for key in sorted(names):
                self._follow(group[key], _join(name, key), Access.NAMED)

    def _visit_class(self, kind: type, label: str, access: Access) -> None:
        self._follow(type(kind), label, Access.USERS)
        for base in filter(native.is_mutable, kind.__mro__):
            library = str(base.__module__).partition(".")[0]
            if not _is_core(library) or library == "torch":
                (values,) = gc.get_referents(vars(base))  # the dict behind the proxy
                limit = Access.NAMED if _is_core(base.__module__) else Access.ALL
                self._note_attributes(base, values, base.__name__, min(access, limit))

    def _visit_module(self, module: ModuleType, label: str, access: Access) -> None:
        name = vars(module).get("__name__")
        if _is_core(name):
            self._note_attributes(module, vars(module), label, Access.USERS)
        elif str(name).partition(".")[0] not in ("podling", "podling_host", "torch_xla"):
            self._note_attributes(module, vars(module), label, access)

    def _note_attributes(self, owner: Any, values: Any, label: str, access: Access) -> None:
        known = self._attributes.get(id(values))
        if known is None or known.access < access:
            self._attributes[id(values)] = _Attributes(values, label, access, owner)
            self._follow_attributes(self._attributes[id(values)])

    def _follow_attributes(self, attributes: _Attributes) -> None:
        values, access = attributes.values, attributes.access
        names = self._names[min(access, Access.NAMED)] & values.keys()
        is_module = issubclass(type(attributes.owner), ModuleType)
        if access == Access.ALL:
            names |= {name for name in values if not str(name).startswith("__")}
        for name in sorted(names - attributes.followed - _UNREAD, key=str):
            attributes.followed.add(name)
            # What a module has imported is no part of it.
            is_code = issubclass(type(values[name]), ModuleType | type)
            limit = Access.NAMED if is_code and is_module else access
            self._follow(values[name], _join(attributes.label, name), min(access, limit))

    def _watch_attributes(self, attributes: _Attributes) -> None:
        values, label = attributes.values, attributes.label
        if issubclass(type(attributes.owner), ModuleType | type):
            items = self._items_of(values, label)
            items.names |= attributes.followed
            items.with_length = True
        else:
            self._watch(self._snapshot.add_names, label, values, attributes.followed)

    def _visit_function(self, function: FunctionType, label: str, is_new: bool) -> None:
        code = function.__code__
        is_run = id(code) in self._ran if self._ran else stacks.is_users(code)
        if is_run or stacks.is_ours(code) or not self._ran:
            self._follow(vars(function).get("__wrapped__"), label, Access.USERS)
        if stacks.is_users(code) or (is_run and not stacks.is_core(code)):
            self._note_attributes(function, vars(function), label, self._seen[id(function)][1])
        if not (is_run and is_new):
            return
        self._reached.add(id(code))
        access = access_of(code)
        if not self._ran:
            self._visit_code(code, function.__globals__)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if stacks.is_users(code):
                self._watch_call(functools.partial(getattr, function, name), label, access)
            else:
                self._follow(getattr(function, name), label, access)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._watch(self._snapshot.add, name, cell)
            with contextlib.suppress(ValueError):  # it is empty
                self._follow_from(code, cell.cell_contents, name, access)

    def _visit_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        reads, is_users = reads_of(code), stacks.is_users(code)
        self._names[Access.NAMED] |= reads.names
        if is_users:
            self._names[Access.USERS] |= reads.names
        access = Access.NAMED if stacks.is_core(code) else access_of(code)
        label = "" if is_users else str(namespace.get("__name__"))
        for name in sorted(reads.globals if is_users else reads.globals & namespace.keys()):
            self._items_of(namespace, label).names.add(name)
            self._follow_from(code, namespace.get(name), _join(label, name), access)
        package = str(namespace.get("__package__")).split(".")
        for name in sorted(reads.imports):
            # It may be relative, to any of the packages around.
            prefixes = (package[:count] for count in range(len(package) + 1))
            for full in {name.partition(".")[0], *(".".join([*it, name]) for it in prefixes)}:
                self._follow_from(code, sys.modules.get(full.rstrip(".")), full, access)
        for inner in () if self._ran else nested(code):
            self._visit_code(inner, namespace)

    def _follow_from(self, code: CodeType, item: Any, label: str, access: Access) -> None:
        """A library's modules are large, so there only the names of this one function count."""
        if stacks.is_core(code) and type(item) is itertools.count:  # PyTorch numbers things so
            return None
        if not issubclass(type(item), ModuleType) or not _is_core(vars(item).get("__name__")):
            return self._follow(item, label, access)
        if (id(code), id(item)) not in self._searched:
            self._searched.add((id(code), id(item)))
            self._follow(type(item), label, Access.NAMED)
            for name in sorted(reads_of(code).names & vars(item).keys()):
                self._items_of(vars(item), item.__name__).names.add(name)
                self._follow_from(code, vars(item)[name], _join(label, name), Access.NAMED)
        return None
