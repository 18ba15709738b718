"""Compiles a row's JAX step for chips that need not exist, and prints the folder of the results.

That holds `step.mlir`, `step.hlo` and `memory.json`. The same program is never compiled twice.
"""

import argparse
import hashlib
import json
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

from jax.experimental import topologies

from programs import rows
from programs.chips import CHIPS
from programs.jax_layers import Layout
from programs.jax_step import step_of

H100 = Path(__file__).with_name("h100.txtpb")
# Autotuning would run kernels.
GPU_OPTIONS = {"xla_gpu_autotune_level": 0}


def _h100s() -> Any:
    from jax._src.cudnn import fused_attention_stablehlo

    # JAX puts these questions to a GPU.
    vars(fused_attention_stablehlo).update(
        check_cudnn_version=lambda: 91000,
        check_compute_capability=lambda least: float(least) <= 9,
        is_cuda_compute_capability_equal=lambda capability: float(capability) == 9,
    )
    description = H100.read_text()
    return topologies.get_topology_desc("h100", "cuda", target_config=description, topology="1x1x8")


def compile_once(row: rows.Row, chip: str, cache: Path) -> Path:
    platform = CHIPS[chip]
    is_gpu = platform == "cuda"
    topology = _h100s() if is_gpu else topologies.get_topology_desc(f"{chip}:2x4", "tpu")
    lowered = step_of(row, Layout(row, topology.devices, platform)).lower(platform)
    text, options = lowered.as_text(), GPU_OPTIONS if is_gpu else {}
    versions = [metadata.version("jaxlib"), topology.devices[0].client.platform_version]
    versions += [metadata.version("jax-cuda13-pjrt"), H100.read_text()] if is_gpu else []
    key = hashlib.sha256(json.dumps([text, chip, options, versions]).encode()).hexdigest()
    folder = cache / key[:32]
    if not folder.exists():
        compiled = lowered.compile(options)
        cache.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=cache))
        memory = {"temporary_bytes": compiled.memory_analysis().temp_size_in_bytes}
        (unfinished / "step.mlir").write_text(text)
        (unfinished / "step.hlo").write_text(compiled.as_text())
        (unfinished / "memory.json").write_text(json.dumps(memory))
        unfinished.rename(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=list(rows.ROWS))
    parser.add_argument("chip", choices=list(CHIPS))
    parser.add_argument("cache", type=Path)
    rows.add_size_options(parser)
    args = parser.parse_args()
    print(compile_once(rows.chosen(args.row, args), args.chip, args.cache))


if __name__ == "__main__":
    main()
