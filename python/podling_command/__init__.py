"""Where the `podling` command starts.

Importing the package `podling` loads PyTorch and the engine, which takes seconds and is refused
in a broken installation. The command needs neither, so it gets the package without running it.
"""

import sys
from importlib.util import find_spec, module_from_spec


def main() -> None:
    if "podling" not in sys.modules and (spec := find_spec("podling")):
        sys.modules["podling"] = module_from_spec(spec)
    from podling import _cli

    _cli.main()
