"""Adds results up: the tables, the targets and the page for the docs."""

import collections
import textwrap

from conformance.exceptions import reason_for
from conformance.results import DTYPES, ERRORS, Outcome

MIN_RIGHT = 0.97
MIN_RIGHT_ON_DEVICE = 0.85

_COLUMNS = [outcome for outcome in Outcome if outcome is not Outcome.SKIPPED]

_METHOD = """\
Each entry of OpInfo, PyTorch's own catalogue of ops, runs on `{device}` and on the CPU with the
same inputs, strides and offsets. `make conformance` writes this page. It was measured with torch
{torch} on {samples}.

An entry is right if every sample agrees in values, dtypes, shapes, mutated inputs, aliasing of
outputs with inputs and, for floating dtypes, gradients. "Wrong" means a difference with no
exception. "With fallback" means that some op ran on the CPU.

- Tolerances are PyTorch's defaults and the entry's own overrides. A few float32 entries in which
  large terms cancel have wider ones, which `tests/conformance/entries.py` justifies.
- An element also passes if it is no further from the float64 result than the CPU's is, give or take
  that tolerance.
- Samples that draw random numbers or return uninitialised memory are compared in all but values.
- Indices among ties are compared by the elements they pick, and factorisations by their products.
- Samples that the CPU cannot run are left out, as are entries with no other sample."""


def missed_targets(results):
    """How a full set of float32 results falls short."""
    counts = _counts(results, "float32")
    right, on_device = _right(counts) / counts.total(), counts[Outcome.RIGHT] / counts.total()
    missed = []
    if right < MIN_RIGHT:
        missed.append(f"{right:.1%} of float32 entries are right; the target is {MIN_RIGHT:.0%}")
    if on_device < MIN_RIGHT_ON_DEVICE:
        missed.append(
            f"{on_device:.1%} of float32 entries are right with no fallback; "
            f"the target is {MIN_RIGHT_ON_DEVICE:.0%}"
        )
    if counts[Outcome.WRONG]:
        missed.append(f"{counts[Outcome.WRONG]} float32 entries are silently wrong; none may be")
    return missed


def summary(results):
    rows = []
    for dtype in DTYPES:
        if counts := _counts(results, dtype):
            total = counts.total()
            cells = [_share(_right(counts), total), *(_share(counts[o], total) for o in _COLUMNS)]
            rows.append(["`error_inputs`" if dtype == ERRORS else dtype, str(total), *cells])
    return _table(["Inputs", "Entries", "Right", *(o.value.capitalize() for o in _COLUMNS)], rows)


def page(results, device, limit, torch_version):
    results = sorted(results, key=lambda result: (result.name, DTYPES.index(result.dtype)))
    samples = f"at most {limit} evenly spread samples of each entry" if limit else "all samples"
    sections = [
        "# Conformance with PyTorch",
        _METHOD.format(device=device, torch=torch_version, samples=samples),
        "## Summary",
        summary(results),
        "## Errors",
        _errors(results),
        "## Exceptions",
        _failures(results),
        "## Entries that fall back to the CPU",
        _fallbacks(results),
        "## Entries that pass only by the float64 result",
        _by_float64(results),
    ]
    return "\n\n".join(sections) + "\n"


def _errors(results):
    checked = [r for r in results if r.dtype == ERRORS and r.outcome is not Outcome.SKIPPED]
    if not checked:
        return "Not measured."
    right = [result for result in checked if result.right]
    calls = sum(result.samples for result in right)
    reworded = sum(len(result.other_messages) for result in right)
    return textwrap.fill(
        "`error_inputs` are calls that the CPU refuses; all of them are run. An entry is right if "
        "each raises the CPU's exception type, at the call or by the next read. "
        '"Raises" means another type, and "wrong" no exception. '
        f"The {len(right)} right entries hold {calls} calls, of which {calls - reworded} also "
        "have PyTorch's message.",
        width=100,
    )


def _failures(results):
    dtypes = collections.defaultdict(list)
    for result in results:
        if result.failed:
            reason = reason_for(result) or f"Unexplained: {result.detail.splitlines()[0][:160]}"
            dtypes[result.name, result.outcome.value, reason].append(result.dtype)
    rows = [[f"`{name}`", ", ".join(found), *rest] for (name, *rest), found in dtypes.items()]
    return _table(["Entry", "Inputs", "Outcome", "Reason"], rows)


def _fallbacks(results):
    dtypes, ops = collections.defaultdict(list), collections.defaultdict(set)
    for result in results:
        if result.outcome is Outcome.FALLBACK and result.dtype != ERRORS:
            dtypes[result.name].append(result.dtype)
            ops[result.name].update(f"`{op}`" for op in result.fallbacks)
    rows = [[f"`{name}`", ", ".join(dtypes[name]), ", ".join(sorted(ops[name]))] for name in ops]
    return _table(["Entry", "Inputs", "Ops on the CPU"], rows)


def _by_float64(results):
    names = collections.defaultdict(list)
    for result in results:
        if result.right and result.needed_float64:
            names[result.dtype].append(f"`{result.name}`")
    rows = [[dtype, ", ".join(names[dtype])] for dtype in DTYPES if dtype in names]
    return _table(["Inputs", "Entries"], rows)


def _counts(results, dtype):
    return collections.Counter(
        r.outcome for r in results if r.dtype == dtype and r.outcome is not Outcome.SKIPPED
    )


def _right(counts):
    return counts[Outcome.RIGHT] + counts[Outcome.FALLBACK]


def _share(count, total):
    return f"{count} ({count / total:.1%})" if count else "0"


def _table(header, rows):
    if not rows:
        return "None."
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in line)} |" for line in lines)
