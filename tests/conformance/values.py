"""Checks one entry's samples in one dtype against the CPU."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable

import torch

from conformance.comparison import structure_mismatch, value_mismatch
from conformance.invariants import invariants
from conformance.observation import Observation, observe
from conformance.results import Outcome, Result
from conformance.samples import Sample


@dataclasses.dataclass
class Case:
    name: str
    dtype: str
    op: Callable
    samples: list[Sample]
    tolerance: tuple[float, float] = (0.0, 0.0)
    uninitialised: bool = False


@dataclasses.dataclass
class _Reference:
    sample: Sample
    seen: Observation
    backward: bool
    random: bool


def check_values(case, device):
    with _recorded_warnings() as cpu_warnings:
        references = list(filter(None, (_reference(case.op, s) for s in case.samples)))
    if not references:
        return Result(case.name, case.dtype, Outcome.SKIPPED, "the CPU runs no sample")

    device.start_counting()
    with _recorded_warnings() as device_warnings:
        observed = _run_together(case.op, references, device)
    result = Result(case.name, case.dtype, Outcome.RIGHT, samples=len(references))
    result.fallbacks = device.fallbacks()
    result.warnings = sorted(device_warnings - cpu_warnings)
    if result.fallbacks:
        result.outcome = Outcome.FALLBACK

    # A wrong value outranks an exception, so one sample that raises must not hide the others.
    for reference, actual in zip(references, observed, strict=True):
        if isinstance(actual, str):
            if result.right:
                result.outcome, result.detail = Outcome.RAISES, actual
                result.sample = str(reference.sample)
            continue
        mismatch, needed_float64 = _judge(case, reference, actual)
        result.needed_float64 |= needed_float64
        if mismatch:
            result.outcome, result.detail = Outcome.WRONG, mismatch
            result.sample = str(reference.sample)
            break
    return result


def describe_error(error):
    return f"{type(error).__name__}: {error}"


def _reference(op, sample):
    """What the CPU does with a sample; None if it raises even without the backward pass."""
    for backward in (any(x.requires_grad for x in sample.tensors()), False):
        state = torch.get_rng_state()
        with contextlib.suppress(Exception):
            seen = observe(op, sample, "cpu", backward=backward)
            # Deciding by sample lets dropout with p=0 and attention without it be held to values.
            random = not torch.equal(state, torch.get_rng_state())
            return _Reference(sample, seen, backward, random)
    return None


def _run_together(op, references, device):
    """An observation or an error message for each sample, from one program where possible."""
    recorded = []
    for reference in references:
        try:
            recorded.append(observe(op, reference.sample, device.name, backward=reference.backward))
        except Exception as error:
            recorded.append(describe_error(error))
    try:
        device.finish()
        return [seen if isinstance(seen, str) else seen.read() for seen in recorded]
    except Exception as error:
        if len(references) == 1:
            return [describe_error(error)]
    # A failed program takes all its samples with it; singly, they show which one is to blame.
    recorded.clear()
    return [_run_together(op, [reference], device)[0] for reference in references]


def _judge(case, reference, actual):
    """The mismatch, if any, and whether it took the float64 result to accept the values."""
    mismatch = structure_mismatch(actual, reference.seen)
    if mismatch or reference.random or case.uninitialised:
        return mismatch, False
    sample = reference.sample
    actual, expected = (invariants(case.name, sample, seen) for seen in (actual, reference.seen))
    mismatch = value_mismatch(actual, expected, case.tolerance)
    if not mismatch:
        return None, False
    try:
        exact = observe(case.op, sample, "cpu", backward=reference.backward, widen=True)
    except Exception:
        return mismatch, False
    exact = invariants(case.name, sample, exact)
    mismatch = value_mismatch(actual, expected, case.tolerance, exact)
    return mismatch, not mismatch


@contextlib.contextmanager
def _recorded_warnings():
    messages = set()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages.update(str(warning.message) for warning in caught)
