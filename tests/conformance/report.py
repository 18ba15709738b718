"""Adds results up: the tables, the targets and the page for the docs."""

import collections
import textwrap

from conformance.exceptions import reason_for
from conformance.results import DTYPES, ERRORS, Outcome

MIN_RIGHT = 0.97
MIN_RIGHT_ON_DEVICE = 0.85

_COLUMNS = [outcome for outcome in Outcome if outcome is not Outcome.SKIPPED]

_METHOD = """\
`make conformance` writes this page. It ran OpInfo, PyTorch's catalogue of ops, on `{device}` and on
the CPU, with torch {torch} and {samples}.

An entry is right if every sample agrees in values, dtypes, shapes, mutation, aliasing and
gradients, and wrong if one differs with no exception. Tolerances are PyTorch's, but for a few that
`tests/conformance/entries.py` justifies. An element also passes if, within tolerance, it is as
close to the float64 result as the CPU's. Random and uninitialised values are not compared, ties
are compared by their elements, and factorisations by their products. Samples that the CPU cannot
run are left out."""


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
        "`error_inputs` are calls that the CPU refuses. Each must raise the CPU's exception type "
        "by the next read. "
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
    return _table(["Entries", "Inputs", "Outcome", "Reason"], _merged(rows))


def _fallbacks(results):
    dtypes, ops = collections.defaultdict(list), collections.defaultdict(set)
    for result in results:
        if result.outcome is Outcome.FALLBACK and result.dtype != ERRORS:
            dtypes[result.name].append(result.dtype)
            ops[result.name].update(f"`{op}`" for op in result.fallbacks)
    rows = [[f"`{name}`", ", ".join(dtypes[name]), ", ".join(sorted(ops[name]))] for name in ops]
    return _table(["Entries", "Inputs", "Ops on the CPU"], _merged(rows))


def _by_float64(results):
    names = collections.defaultdict(list)
    for result in results:
        if result.right and result.needed_float64:
            names[result.dtype].append(f"`{result.name}`")
    rows = [[dtype, ", ".join(names[dtype])] for dtype in DTYPES if dtype in names]
    return _table(["Inputs", "Entries"], rows)


def _merged(rows):
    """Rows that differ only in their first cell become one."""
    firsts = collections.defaultdict(list)
    for first, *rest in rows:
        firsts[tuple(rest)].append(first)
    return [[", ".join(names), *rest] for rest, names in firsts.items()]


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
