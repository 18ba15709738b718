"""The entries that are known to fail, each with its reason. They still count as not right."""

import dataclasses

from conformance.results import DTYPES, Outcome


@dataclasses.dataclass(frozen=True)
class Known:
    reason: str
    dtypes: tuple[str, ...] = DTYPES
    # A listed entry that fails in another way is a new failure.
    outcome: Outcome = Outcome.RAISES


_SPARSE = Known("XLA has no sparse layouts, so they are refused.")
_NARROW_CHUNKS = Known(
    "PyTorch sums the chunks in float32 only on the CPU and CUDA, unless `acc_dtype` says so.",
    ("bfloat16",),
    Outcome.WRONG,
)

EXCEPTIONS = {
    "chalf": Known("XLA has no complex32, so that dtype is refused."),
    "fft.hfft2": Known(
        "Large terms cancel, and one element differs by 2.3e-5 where 1.8e-5 is allowed.",
        ("int64",),
        Outcome.WRONG,
    ),
    "histc": Known(
        "An element within one rounding error of a bin's edge falls on the other side of it.",
        ("float64",),
        Outcome.WRONG,
    ),
    "matrix_exp": Known(
        "The CPU's bfloat16 kernel returns NaN or huge numbers; the device computes in float32.",
        ("bfloat16",),
        Outcome.WRONG,
    ),
    "nextafter": Known(
        "XLA compares subnormal numbers as zero, which zeroes their gradient.",
        ("bfloat16",),
        Outcome.WRONG,
    ),
    "nn.functional.linear_cross_entropy": Known(
        "log_softmax is rounded once here, but more often on the CPU; the gradient magnifies that.",
        ("bfloat16",),
        Outcome.WRONG,
    ),
    "nn.functional.linear_cross_entropy.chunked": _NARROW_CHUNKS,
    "nn.functional.linear_cross_entropy.chunked_none": _NARROW_CHUNKS,
    "sparse.mm.reduce": _SPARSE,
    "sparse.sampled_addmm": _SPARSE,
    "to_sparse": _SPARSE,
}


def reason_for(result):
    """Why this failure is accepted; None if it is not."""
    known = EXCEPTIONS.get(result.name)
    if known and result.dtype in known.dtypes and result.outcome is known.outcome:
        return known.reason
    return None
