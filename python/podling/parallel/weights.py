"""Fills a split model from safetensors files, and writes it to them, one tensor at a time."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import nn

from podling import _engine
from podling.distributed import exchange
from podling.parallel import unfilled
from podling.parallel.conversions import conversions
from podling.runtime import ranks
from podling.runtime.devices import is_xla
from podling_host.base import atomic

_INDEX = "model.safetensors.index.json"
_FILE_BYTES = 1 << 30


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"load_weights: {path} is no whole safetensors file: {error}") from None


def _files(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    if (source / _INDEX).exists():
        names = json.loads((source / _INDEX).read_bytes())["weight_map"].values()
        return [source / Path(name).name for name in sorted(set(names))]
    if files := sorted(source.glob("*.safetensors")):
        return files
    raise FileNotFoundError(f"load_weights: {source} has no .safetensors file.")


def _stored(source: Path) -> dict[str, tuple[Path, list[int]]]:
    """The file and the shape of each tensor."""
    found: dict[str, tuple[Path, list[int]]] = {}
    for path in _files(source):
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118
                if name in found:
                    raise ValueError(
                        f"load_weights: {found[name][0]} and {path} both have {name}. Name one."
                    )
                found[name] = path, file.get_slice(name).get_shape()
    return found


def _names_by_tensor(model: nn.Module) -> list[tuple[torch.Tensor, list[str]]]:
    """A tied weight has several."""
    found: dict[int, tuple[torch.Tensor, list[str]]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if torch.is_tensor(tensor):
            found.setdefault(id(tensor), (tensor, []))[1].append(name)
    return list(found.values())


def _fill(tensor: torch.Tensor, name: str, source: Any) -> None:
    """From a tensor, or a slice of safetensors."""
    # These take a second to import.
    from torch.distributed.checkpoint import metadata

    from podling.checkpoint.shards import ShardLoader

    whole = metadata.ChunkStorageMetadata(torch.Size([0] * tensor.dim()), tensor.shape)
    saved = metadata.TensorStorageMetadata(
        metadata.TensorProperties(tensor.dtype), tensor.shape, [whole]
    )
    loader = ShardLoader(name, tensor, saved)
    for read in loader.reads:
        ends = zip(read.storage_offsets, read.lengths, strict=True)
        box = tuple(slice(start, start + length) for start, length in ends)
        loader.region(read).copy_(source[box or ...])
    loader.upload()
    unfilled.note_filled(tensor)
    if is_xla(tensor):
        _engine.prefetch(tensor)


def load_weights(
    model: nn.Module, source: str | os.PathLike[str], strict: bool = True
) -> list[str]:
    """Fill the model from a safetensors file, or a folder of them as the Hub has. Each host reads
    only its own shards. Returns the names that the files lack, which with `strict` is an error."""
    if any(it.is_meta for it in model.parameters()):
        raise ValueError("load_weights: the model is on meta. Call podling.parallelize first.")
    stored, prefix = _stored(Path(source)), f"{getattr(model, 'base_model_prefix', '')}."
    shapes = {name: shape for name, (_, shape) in stored.items()}
    renamed, joins = conversions(model, stored)
    made_by: dict[str, int] = {}
    for number, join in enumerate(joins):
        for made, it in join.run(lambda name: torch.empty(shapes[name], device="meta")).items():
            made_by[made], shapes[made] = number, list(it.shape)

    found, missing = [], []
    for tensor, names in _names_by_tensor(model):
        # A Transformers model with a head may be loaded from one without, and the reverse.
        forms = [*names, *(it.removeprefix(prefix) for it in names), prefix + names[0]]
        forms = [renamed[it] for it in names if it in renamed] + forms
        if (name := next((it for it in forms if it in shapes), None)) is None:
            missing.append(names[0])
        elif shapes[name] != list(tensor.shape):
            raise ValueError(
                f"load_weights: {name} has the shape {shapes[name]} in {source}, but "
                f"{list(tensor.shape)} in the model. Build the model as it was saved."
            )
        else:
            found.append((tensor, name))
    if missing and strict:
        raise ValueError(
            f"load_weights: {source} lacks {missing[0]} and {len(missing) - 1} more of the model's "
            "tensors. To load the rest, pass strict=False."
        )

    def read(name: str) -> torch.Tensor:
        with _open(stored[name][0]) as file:
            return file.get_tensor(name)

    for tensor, name in found:
        if name in made_by:
            _fill(tensor, name, joins[made_by[name]].run(read)[name])
            continue
        # Anew for each, as what has been read stays mapped until it is closed.
        with _open(stored[name][0]) as file:
            _fill(tensor, name, file.get_slice(name))
    return missing


def _by_file(model: nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}
    for tensor, names in _names_by_tensor(model):
        if tensors and sum(it.nbytes for it in (tensor, *tensors.values())) > _FILE_BYTES:
            yield tensors
            tensors = {}
        tensors[names[0]] = tensor.detach()
    yield tensors


def save_weights(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write a folder that `load_weights` and `from_pretrained` read. Every host calls it, and the
    first writes, holding 1 GiB or one tensor at a time."""
    path, writes = Path(folder), ranks.is_master_ordinal(local=False)
    is_taken = writes and any(path.glob("*.safetensors*"))
    if any(exchange.rendezvous("save_weights", b"1" * is_taken)):
        raise FileExistsError(f"save_weights: {path} has weights already. Name a new folder.")
    files = list(_by_file(model))
    places: dict[str, str] = {}
    for number, tensors in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        places |= dict.fromkeys(tensors, name)
        # Every host takes part in each read.
        whole = {key: copy for key, it in tensors.items() for copy in [it.cpu()] if writes}
        if writes:
            path.mkdir(parents=True, exist_ok=True)
            save_file(
                {k: it.contiguous() for k, it in whole.items()}, path / name, {"format": "pt"}
            )
        del whole
    if writes:
        for config in (getattr(model, it, None) for it in ("config", "generation_config")):
            if config is not None and hasattr(config, "save_pretrained"):
                config.save_pretrained(path)
        size = sum(it.nbytes for tensors in files for it in tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        with atomic.write(path / _INDEX) as file:
            file.write(json.dumps(index, indent=2).encode())
    exchange.rendezvous("save_weights")
