import subprocess
import sys
from pathlib import Path

# In a process of its own, because pytest's may have started XLA and then must not fork.
SCRIPT = """
import signal
from conformance.pool import run_in_workers
from conformance.results import Outcome, Result

def check(name, dtype):
    if name == "dies":
        signal.raise_signal(signal.SIGKILL)
    if name == "hangs":
        signal.pause()
    return Result(name, dtype, Outcome.RIGHT)

keys = [(name, "bool") for name in ["first", "dies", "hangs", "last"]]
for result in run_in_workers(lambda: check, keys, jobs=1, timeout=3):
    print(result.name, result.outcome.value, result.detail, sep=",")
"""


def test_a_crash_or_a_hang_costs_only_its_own_entry():
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[1], text=True
    )
    assert output.splitlines() == [
        "first,right on device,",
        "dies,crashed,the worker died of SIGKILL",
        "hangs,timed out,no result within the time limit",
        "last,right on device,",
    ]
