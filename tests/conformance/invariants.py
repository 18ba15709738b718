"""Reduces results that are not unique to what every right answer has in common."""

import dataclasses

import torch

# PyTorch does not say which of several equal elements these pick, unlike `max` and `argmax`.
# The numbers are where `dim` stands among the arguments.
_PICKS_AMONG_TIES = {
    "argsort": 1,
    "kthvalue": 2,
    "masked.median": 1,
    "median": 1,
    "mode": 1,
    "msort": 1,
    "nanmedian": 1,
    "sort": 1,
    "topk": 2,
}


def invariants(name, sample, seen):
    """`seen`, an observation on the CPU, without the choices that the op is free to make."""
    if name in _PICKS_AMONG_TIES and not sample.kwargs.get("stable"):
        return _without_ties(name, sample, seen)
    if name in _FACTORISATIONS:
        return dataclasses.replace(seen, outputs=_FACTORISATIONS[name](*seen.outputs))
    return seen


def differentiable_part(name, default):
    """OpInfo hides the signs of eigenvectors and singular vectors, but not those of Q and R."""
    if name == "linalg.qr":
        return lambda factors: [factor.abs() for factor in factors]
    return default


def _without_ties(name, sample, seen):
    source = sample.args[0].detach()
    outputs = seen.outputs
    returns_indices = len(outputs) == 2 or name == "argsort"
    if returns_indices and source.dim() and source.numel():
        position = _PICKS_AMONG_TIES[name]
        given = sample.args[position] if position < len(sample.args) else None
        dim = sample.kwargs.get("dim", given)
        outputs = [*outputs[:-1], *_picked(source, -1 if dim is None else dim, outputs[-1])]
    gradients = [_summed_over_ties(source, gradient) for gradient in seen.gradients]
    return dataclasses.replace(seen, outputs=outputs, gradients=gradients)


def _picked(source, dim, indices):
    """The elements that `indices` point at, and whether they are in range and all different."""
    if indices.dim() < source.dim():
        indices = indices.unsqueeze(dim)
    in_range = indices.clamp(0, source.size(dim) - 1)
    distinct = indices.sort(dim).values.diff(dim=dim) != 0
    return source.gather(dim, in_range), in_range == indices, distinct


def _summed_over_ties(source, gradient):
    values, groups = source.double().nan_to_num().flatten().unique(return_inverse=True)
    sums = torch.zeros_like(values).index_add(0, groups, gradient.double().flatten())
    return sums.to(gradient.dtype)


def _svd(u, s, vh):
    k = s.size(-1)
    return [s, (u[..., :k] * s.unsqueeze(-2)) @ vh[..., :k, :], u.mH @ u, vh @ vh.mH]


def _eigh(values, vectors):
    return [values, (vectors * values.unsqueeze(-2)) @ vectors.mH, vectors.mH @ vectors]


def _eigvals(values):
    # Eigenvalues come in no set order. The slant separates conjugate pairs.
    return [values.gather(-1, (values.real + 0.1 * values.imag).argsort())]


def _eig(values, vectors):
    matrix = torch.linalg.solve(vectors, vectors * values.unsqueeze(-2), left=False)
    return [*_eigvals(values), matrix, torch.linalg.vector_norm(vectors, dim=-2)]


def _qr(q, r):
    return [r.abs(), q @ r, q.mH @ q] if q.numel() else [r.abs()]


_FACTORISATIONS = {
    "linalg.eig": _eig,
    "linalg.eigh": _eigh,
    "linalg.eigvals": _eigvals,
    "linalg.qr": _qr,
    "linalg.svd": _svd,
    "svd": lambda u, s, v: _svd(u, s, v.mH),
}
