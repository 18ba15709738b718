"""Runs a saved export with JAX and NumPy alone: run_in_jax.py FOLDER INPUTS.npz RESULTS.npz"""

import json
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
import numpy as np
from jax.extend.backend import get_backend

jax.config.update("jax_enable_x64", True)  # or PyTorch's int64 would arrive as int32


def run(folder: Path, inputs: list[np.ndarray]) -> list[jax.Array]:
    meta = json.loads((folder / "functions/forward.meta").read_text())

    def argument(location: dict[str, Any], signature: dict[str, Any]) -> jax.Array:
        if location["type_"] == "input_arg":
            return jax.device_put(inputs[location["position"]])
        if location["type_"] == "parameter":
            path = folder / "data" / quote(location["name"], safe="")
        else:
            path = folder / "constants" / str(location["position"])
        return jax.device_put(np.load(path).view(signature["dtype"]))

    backend = get_backend()
    bytecode = (folder / "functions/forward.bytecode").read_bytes()
    program = backend.compile_and_load(bytecode, backend.local_devices()[:1])
    return program.execute(list(map(argument, meta["input_locations"], meta["input_signature"])))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    np.savez(sys.argv[3], *run(Path(sys.argv[1]), list(np.load(sys.argv[2]).values())))
