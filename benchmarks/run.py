"""Time the same steps on Podling and its peers, interleaved in one run.

docs/reference/performance.md defines each measure. The run fails if the backends differ in their
first two losses or their first gradients, if ten float64 steps give other losses on Podling than on
the CPU, or if Podling falls back to the CPU. A missed speed target is only reported, because times
depend on the machine.
"""

import argparse
import os
import shutil
import sys

import findings
import targets
from measure import PEERS, WorkerError, measure

BACKENDS = ("podling", "podling-capture", "podling-openxla", *PEERS, "jax", "cpu", "cpu-compiled")
# Not taken from workloads.py, so that this process needs neither torch nor the examples.
WORKLOADS = ("transformer", "mlp", "resnet", "resnet50", "bert", "vit", "gpt2")
# A workload's processes all live at once, and BERT's would take 24 GB. No target needs these.
LEFT_OUT = {"bert": ("podling-openxla", "cpu-compiled")}


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--peer-python", metavar="PATH", help="the Python that has torch-xla 2.9 and torchax")
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--backends", nargs="+", choices=BACKENDS, help="all; peers only with --peer-python")
    add("--rounds", type=int, default=5, metavar="N", help="timed rounds per backend (5)")
    add("--starts", type=int, default=1, metavar="N", help="fresh processes per first step (1)")
    options = parser.parse_args(arguments)
    options.left_out = {} if options.backends else LEFT_OUT
    if options.backends is None:
        options.backends = [b for b in BACKENDS if b not in PEERS or options.peer_python]
    if set(PEERS) & set(options.backends) and not shutil.which(options.peer_python or ""):
        parser.error("a peer needs --peer-python with the path of a Python interpreter")
    if min(options.rounds, options.starts) < 1:
        parser.error("--rounds and --starts must be at least 1")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse_arguments(arguments)
    pythons = {
        backend: options.peer_python if backend in PEERS else sys.executable
        for backend in BACKENDS
        if backend in options.backends
    }
    results = {}
    load, _, _ = os.getloadavg()
    for workload in options.workloads:
        print(f"Measuring {workload}...", file=sys.stderr)
        left_out = options.left_out.get(workload, ())
        chosen = {name: python for name, python in pythons.items() if name not in left_out}
        try:
            results[workload] = measure(workload, chosen, options.rounds, options.starts)
        except WorkerError as error:
            print(error, file=sys.stderr)
            return 1
        print(findings.table({workload: results[workload]}), file=sys.stderr)

    for backend, measurement in results[options.workloads[0]].items():
        print(f"{backend}: {measurement.version}")
    cores = len(os.sched_getaffinity(0))
    print(f"Cores: {cores}; load average before the run: {load:.1f}")
    print(f"Medians; rounds: {options.rounds}, starts: {options.starts}")
    print(f"\n{findings.table(results)}\n\n{targets.table(results)}\n")
    failed = False
    for workload, measured in results.items():
        for caveat in findings.caveats(measured):
            print(f"Note, {workload}: {caveat}")
        for problem in findings.problems(measured):
            print(f"FAILED {workload}: {problem}")
            failed = True
    if not failed and len(pythons) > 1:
        print("The backends agree on losses and gradients.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
