"""An export's folder, which docs/guide/export.md describes. Reading one unpickles and imports
nothing."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import json
import os
import tempfile
import types
import typing
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

import numpy as np
import torch

from podling.export import bytecode, trees
from podling.export.bundle import (
    Convention,
    StableHLOFunc,
    StableHLOFunctionMeta,
    StableHLOModelBundle,
    VariableSignature,
    VariableType,
    signature_of,
    to_array,
)
from podling_host.storage import urls

FORMAT = 1
_MANIFEST = "manifest.json"


class StableHLOJSONSerializer(json.JSONEncoder):
    def default(self, o: Any) -> Any:
        if isinstance(o, VariableType):
            return o.value
        return vars(o) if dataclasses.is_dataclass(o) else super().default(o)


_hints = functools.cache(typing.get_type_hints)


def _parse(kind: Any, value: Any) -> Any:
    """JSON as the annotated type."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _parse(parts[0], value)
    if origin in (list, tuple):
        kinds = parts * len(_parse(list, value)) if origin is list else parts
        return origin(_parse(*it) for it in zip(kinds, value, strict=True))
    if hasattr(kind, "__dataclass_fields__"):
        return kind(**{name: _parse(it, value[name]) for name, it in _hints(kind).items()})
    if kind is VariableType:
        return VariableType(value)
    if kind is not Any and type(value) is not kind:
        raise ValueError(f"{value!r:.60} is no {kind.__name__}")
    return value


def stablehlo_obj_hook(dct: dict[str, Any]) -> Any:
    """An `object_hook` with which `json.load` gives a `.meta` file's StableHLOFunctionMeta."""
    is_meta = dct.keys() == _hints(StableHLOFunctionMeta).keys()
    return _parse(StableHLOFunctionMeta, dct) if is_meta else dct


def _json(value: Any) -> bytes:
    return json.dumps(value, cls=StableHLOJSONSerializer).encode()


def _path(folder: str, name: object) -> str:
    return f"{folder}/{quote(str(name), safe='')}"


def _write(content: Any, file: typing.IO[bytes]) -> None:
    if isinstance(content, bytes):
        file.write(content)
        return
    array = to_array(content)
    if array.dtype.isbuiltin == 2:  # bfloat16 or float8, which the format has no name for
        array = array.view(f"V{array.itemsize}")
    np.save(file, array, allow_pickle=False)


def _contents(bundle: StableHLOModelBundle, with_weights: bool) -> dict[str, Any]:
    files = {_path("data", k): v for k, v in bundle.state_dict.items() if with_weights}
    files |= {_path("constants", i): it for i, it in enumerate(bundle.additional_constants)}
    described, metas = {}, {}
    for function in bundle.stablehlo_funcs:
        stem = _path("functions", function.meta.name)
        files[f"{stem}.bytecode"] = function.bytecode
        if function.text is not None:
            files[f"{stem}.mlir"] = function.text.encode()
        metas[f"{stem}.meta"] = _json(function.meta)
        digest = hashlib.sha256(function.bytecode).hexdigest()
        described[function.meta.name] = {"sha256": digest, **vars(function.convention)}
    return files | {_MANIFEST: _json({"format": FORMAT, "functions": described})} | metas


def save(bundle: StableHLOModelBundle, folder: urls.Url, with_weights: bool) -> None:
    """An older export stays whole until all is written. While files are replaced the folder has no
    `.meta`, so a mixture of the two never opens."""
    folder, files = urls.normalize(folder), _contents(bundle, with_weights)
    if is_local := urls.is_local(folder):
        for name in ("functions", "constants", "data")[: 3 if with_weights else 2]:
            os.makedirs(urls.join(folder, name), exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving", dir=folder if is_local else None) as staged:
        for name, content in files.items():
            urls.write_with(urls.join(staged, name), functools.partial(_write, content))
        for name in urls.children(urls.join(folder, "functions")):
            if name.endswith((".meta", ".mlir")):
                urls.remove(urls.join(folder, "functions", name))
        move = os.replace if is_local else urls.upload
        for name in files:
            move(urls.join(staged, name), urls.join(folder, name))


@contextlib.contextmanager
def _reading(folder: str, name: str) -> Iterator[bytes]:
    content = urls.read(url := urls.join(folder, name))
    try:
        yield content
    except (ValueError, TypeError, LookupError, EOFError, RecursionError, MemoryError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(
            f"Cannot load {url}: {reason}. Copy the export again, or save it again."
        ) from None


def _read_manifest(folder: str) -> dict[str, tuple[str, Convention]]:
    if not urls.exists(urls.join(folder, _MANIFEST)):  # torch-xla writes none
        return {}
    with _reading(folder, _MANIFEST) as content:
        manifest = json.loads(content)
        if (number := _parse(int, manifest["format"])) <= FORMAT:
            functions = _parse(dict, manifest["functions"]).items()
            return {name: (it["sha256"], _parse(Convention, it)) for name, it in functions}
    raise ValueError(
        f"Cannot load {folder}: it has format {number}, and this Podling reads up to {FORMAT}. "
        "Upgrade Podling."
    )


def _check(function: StableHLOFunc) -> None:
    meta, convention = function.meta, function.convention
    inputs = len(trees.argument_names(meta.input_pytree_spec or ""))
    outputs = trees.leaf_count(meta.output_pytree_spec or "") - len(convention.fixed_outputs)
    locations = [*meta.input_locations, *convention.updates, *(it for it, _ in meta.unused_inputs)]
    positions = [it.position for it in locations if it.type_ == VariableType.INPUT_ARG]
    positions += [it for it, _ in convention.fixed_inputs]
    results = meta.output_signature
    if (
        len(meta.input_locations) != len(meta.input_signature)
        or not all(0 <= it < inputs for it in positions)
        or outputs + len(convention.updates) + len(convention.counts) != len(results)
        or not all(0 <= dim < len(results[i].shape) for i, dim in convention.counts)
    ):
        raise ValueError(f"its lists do not agree with each other, or with {_MANIFEST}")
    bytecode.checked_module(function)


def _read_function(folder: str, stem: str, manifest: dict[str, Any]) -> StableHLOFunc:
    with _reading(folder, f"{stem}.meta") as content:
        meta = _parse(StableHLOFunctionMeta, json.loads(content))
        if manifest and meta.name not in manifest:
            raise ValueError(f"{_MANIFEST} has no function {meta.name!r}")
        digest, convention = manifest.get(meta.name, (None, Convention()))
    with _reading(folder, f"{stem}.bytecode") as content:
        if digest not in (None, hashlib.sha256(content).hexdigest()):
            raise ValueError(f"its SHA-256 is not the one in {_MANIFEST}")
        function = StableHLOFunc(meta, content, None, convention)
    with _reading(folder, f"{stem}.meta"):
        _check(function)
    with contextlib.suppress(FileNotFoundError), _reading(folder, f"{stem}.mlir") as content:
        function.text = content.decode(errors="replace")
    return function


def _read_array(folder: str, name: str, expected: VariableSignature) -> np.ndarray:
    with _reading(folder, name) as content:
        array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
        if array.dtype == f"V{getattr(torch, expected.dtype).itemsize}":
            array = array.view(expected.dtype)
        if signature_of(array) != expected:
            raise ValueError(f"it holds {signature_of(array)}, but the program takes {expected}")
        return array


def load(folder: urls.Url) -> StableHLOModelBundle:
    bytecode.require_jax()  # which also teaches NumPy bfloat16
    folder = urls.normalize(folder)
    names = urls.children(urls.join(folder, "functions")) if urls.exists(folder) else {}
    # macOS leaves a hidden twin of each file in archives and on other systems' disks.
    stems = [it[:-5] for it in names if it.endswith(".meta") and not it.startswith(".")]
    if not stems:
        raise FileNotFoundError(
            f"Cannot load {folder}: it has no functions/*.meta. Give the folder that "
            "save_as_stablehlo has written, and if that was interrupted, save again."
        )
    manifest = _read_manifest(folder)
    functions = [_read_function(folder, f"functions/{it}", manifest) for it in stems]

    has_weights = bool(urls.children(urls.join(folder, "data")))
    weights: dict[str, Any] = {}
    constants: dict[int, np.ndarray] = {}
    for meta in (it.meta for it in functions):
        for it, signature in zip(meta.input_locations, meta.input_signature, strict=True):
            if it.type_ == VariableType.PARAMETER and has_weights:
                weights[it.name] = _read_array(folder, _path("data", it.name), signature)
            elif it.type_ == VariableType.CONSTANT:
                path = _path("constants", it.position)
                constants[it.position] = _read_array(folder, path, signature)
    if constants.keys() != set(range(len(constants))):
        raise ValueError(f"Cannot load {folder}: its constants are not numbered 0, 1, 2 and so on.")
    return StableHLOModelBundle(weights, [constants[i] for i in sorted(constants)], functions)
