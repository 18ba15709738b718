"""The process that loads Podling and its runtime: `python probe.py FILE CHECK...`.

It adds a line of JSON to FILE after each check. It is run by its path, so that importing the
package is one of the checks.
"""

import ctypes
import dataclasses
import json
import os
import signal
import sys
from typing import Any

_SET_PARENT_DEATH_SIGNAL = 1


def _note(file: str, **fields: Any) -> None:
    with open(file, "a") as notes:
        print(json.dumps(fields), file=notes)


def main(file: str, *checks: str) -> None:
    has_failed = False
    try:
        from podling_cli.doctor import machine, trials

        for check in checks:
            if has_failed and check not in machine.CHECKS:
                return
            found = (
                list(machine.CHECKS[check]()) if check in machine.CHECKS else [trials.run(check)]
            )
            has_failed |= any(it.status == "failed" for it in found)
            _note(file, findings=list(map(dataclasses.asdict, found)))
    except Exception as error:
        _note(file, kind=type(error).__name__, message=str(error).strip())
        os._exit(1)  # a runtime in this state may never shut down


if __name__ == "__main__":
    # Left behind by a doctor that was killed, this process would keep the chips.
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    main(*sys.argv[1:])
