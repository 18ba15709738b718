"""What `podling fit` costs for a Llama of 7 billion parameters, and what it answers.

It uses libtpu if that is installed. Memory is summed over the command, the script and the compiler.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MOST_BYTES = 4e9
MOST_SECONDS = 300
# Weights, gradients and Adam's state are 108 GB in float32.
TARGETS = {"v5e-1": False, "v5e-16": True}


def family(root: int) -> Iterator[tuple[int, float, int]]:
    """The id, CPU seconds and resident bytes of a process and of its descendants."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{root}/stat").read_text().rpartition(")")[2].split()
        seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        yield root, seconds, int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
        for children in Path(f"/proc/{root}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from family(int(child))


def run_measured(target: str, options: list[str], job: list[str]) -> tuple[Any, int, float, float]:
    """The answer of `podling fit`, with its peak of memory, CPU seconds and wall seconds."""
    command = [sys.executable, "-m", "podling_cli", "fit", "--json", "--target", target]
    start, peak, cpu_seconds = time.monotonic(), 0, {}
    with tempfile.TemporaryFile() as output:
        with subprocess.Popen([*command, *options, "--", *job], stdout=output) as process:
            while process.poll() is None:
                found = list(family(process.pid))
                cpu_seconds.update({pid: seconds for pid, seconds, _ in found})
                peak = max(peak, sum(resident for _, _, resident in found))
                time.sleep(0.2)
        if process.returncode not in (0, 1):
            sys.exit(f"podling fit gave no answer for {target}")
        output.seek(0)
        answer = json.load(output)
    return answer, peak, sum(cpu_seconds.values()), time.monotonic() - start


def measure(target: str, options: list[str], job_options: list[str]) -> bool:
    job = [sys.executable, str(Path(__file__).with_name("llama_job.py")), *job_options]
    answer, peak, cpu_seconds, seconds = run_measured(target, options, job)
    print(
        f"| {target} | {answer['compiler'] if answer['memory']['compiled'] else 'none'} "
        f"| {'fits' if answer['fits'] else 'does not fit'} "
        f"| {answer['memory']['peak_bytes'] / 2**30:.1f} | {peak / 1e9:.2f} "
        f"| {cpu_seconds:.0f} | {seconds:.0f} |",
        flush=True,
    )
    print(json.dumps(answer), file=sys.stderr)
    is_right = answer["estimate"] or bool(job_options) or answer["fits"] == TARGETS[target]
    return is_right and peak < MOST_BYTES and seconds < MOST_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--estimate", action="store_true", help="use XLA's CPU compiler")
    parser.add_argument("--layers", help="fewer than 32, for a quick try")
    args = parser.parse_args()
    options = ["--estimate"] * args.estimate
    job_options = ["--layers", args.layers] if args.layers else []
    print("| Target | Compiler | Answer | GiB a device | Host GB | CPU s | Wall s |")
    print("|---|---|---|---|---|---|---|")
    results = [measure(target, options, job_options) for target in args.targets]
    if not all(results):
        sys.exit(f"missed: the right answer in {MOST_BYTES / 1e9:g} GB and {MOST_SECONDS} s")


if __name__ == "__main__":
    main()
