"""Checks that the calls which the CPU refuses are refused on the device too."""

import contextlib
import re

from conformance.devices import Cpu
from conformance.observation import observe
from conformance.results import ERRORS, Outcome, Result
from conformance.values import describe_error


def check_errors(name, op, bad_calls, device):
    """`bad_calls` holds pairs of a sample and a pattern for the message."""
    result = Result(name, ERRORS, Outcome.RIGHT)
    device.start_counting()
    for sample, pattern in bad_calls:
        expected = _error_of(op, sample, Cpu())
        if expected is None:
            continue
        result.samples += 1
        actual = _error_of(op, sample, device)
        if isinstance(actual, type(expected)):
            if str(actual) != str(expected) and not re.search(pattern, str(actual)):
                result.other_messages.append(f"{str(actual)!r}, expected {str(expected)!r}")
        elif result.outcome is not Outcome.WRONG:
            result.outcome = Outcome.WRONG if actual is None else Outcome.RAISES
            found = "no error" if actual is None else describe_error(actual)
            result.detail = f"{found}, expected {describe_error(expected)}"
            result.sample = str(sample)
    result.fallbacks = device.fallbacks()
    if not result.samples:
        result.outcome, result.detail = Outcome.SKIPPED, "the CPU refuses no sample"
    elif result.right and result.fallbacks:
        result.outcome = Outcome.FALLBACK
    return result


def _error_of(op, sample, device):
    """The exception of the call, or of running and reading it; None if there is none."""
    try:
        seen = observe(op, sample, device.name, backward=False)
        device.finish()
        seen.read()
    except Exception as error:
        # Work left pending could raise later and be blamed on another call.
        with contextlib.suppress(Exception):
            device.finish()
        return error.with_traceback(None)
    return None
