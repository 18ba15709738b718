"""What OpInfo leaves out: large, singular and complex matrices, and the errors they raise."""

import pytest
import torch

from support.parity import assert_parity, compiled_modules, no_fallback

BLOCKED = 130  # above the order at which XLA's own algorithms take over


def random(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def positive_definite(*batch, order, dtype=torch.float64):
    a = random(*batch, order, order, dtype=dtype)
    return a @ a.mH / order + torch.eye(order)


@pytest.mark.parametrize(("order", "upper"), [(4, False), (4, True), (BLOCKED, False)])
def test_cholesky_solves_a_complex_system(order, upper):
    def solve(a, b):
        factor = torch.linalg.cholesky(a, upper=upper)
        return factor, torch.cholesky_solve(b, factor, upper=upper)

    a = positive_definite(2, order=order, dtype=torch.complex128)
    assert_parity(solve, a, random(order, 3, dtype=torch.complex128))


@pytest.mark.parametrize("order", [4, BLOCKED])
def test_cholesky_names_the_minor_that_fails_and_factors_the_other_matrices(order):
    a = positive_definite(3, order=order)
    a[0, 2, 2] = -1
    a[2, -1] = a[2, :, -1] = 0

    def factor(a):
        factors, info = torch.linalg.cholesky_ex(a)
        return factors[1], info

    assert_parity(factor, a)


@pytest.mark.parametrize(
    "call",
    [torch.linalg.cholesky, torch.linalg.inv, lambda a: torch.linalg.solve(a, a[0])],
)
def test_a_singular_matrix_raises_at_the_call_so_that_it_can_be_caught(call):
    a = torch.ones(3, 3)
    with pytest.raises(torch.linalg.LinAlgError) as expected:
        call(a)
    with no_fallback(), pytest.raises(torch.linalg.LinAlgError) as actual:
        call(a.to("xla"))
    assert str(actual.value) == str(expected.value)


def test_a_singular_matrix_is_still_factored():
    a = torch.tensor([[0.0, 1, 2], [0, 2, 4], [0, 4, 1]])
    assert_parity(lambda a: (*torch.linalg.lu_factor_ex(a), a.det(), *a.slogdet()), a)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_determinants_gradient_does_not_depend_on_the_layout(transposed):
    def determinants(a):
        a = a.mT if transposed else a
        return a.det(), a.slogdet().logabsdet

    assert_parity(determinants, random(2, 4, 4).requires_grad_())


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("adjoint", [False, True])
def test_lu_solves_a_complex_system_from_either_side(left, adjoint):
    def solve(a, b):
        lu, pivots = torch.linalg.lu_factor(a)
        return lu, pivots, torch.linalg.lu_solve(lu, pivots, b, left=left, adjoint=adjoint)

    a, b = random(2, 1, 4, 4, dtype=torch.complex128), random(3, 4, 4, dtype=torch.complex128)
    assert_parity(solve, a, b)


def test_a_large_inverse_and_its_gradient():
    assert_parity(torch.linalg.inv, random(BLOCKED, BLOCKED).requires_grad_())


def test_bad_pivots_raise_by_the_next_read():
    lu, pivots = torch.eye(2, device="xla"), torch.tensor([1, 3], dtype=torch.int32).to("xla")
    with pytest.raises(RuntimeError, match=r"lu_solve.*pivots"):
        torch.linalg.lu_solve(lu, pivots, lu).cpu()


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 5)])
def test_complex_qr_has_lapacks_signs(shape):
    def factor(a):
        packed, tau = torch.geqrf(a)
        return packed, tau, torch.ormqr(packed, tau, a.mH, left=False), *torch.linalg.qr(a)

    assert_parity(factor, random(*shape, dtype=torch.complex128))


@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_qr_neither_overflows_nor_underflows(scale):
    a = random(4, 3, dtype=torch.float32) * scale
    assert_parity(lambda a: torch.linalg.qr(a).Q, a)


def test_matrix_exp_scales_each_matrix_by_its_own_norm():
    scales = torch.tensor([0, 1e-3, 1, 30, torch.inf]).view(-1, 1, 1)
    a = random(5, 3, 3)
    assert_parity(torch.linalg.matrix_exp, (a - a.mT) * scales)


def test_householder_products_and_their_gradients_in_double_precision():
    packed, tau = random(2, 5, 4).requires_grad_(), random(2, 3).requires_grad_()
    assert_parity(torch.linalg.householder_product, packed, tau)


def test_the_strict_triangles_of_one_element_are_empty():
    assert_parity(lambda a: (a.tril(-1), a.triu(1)), torch.ones(2, 1, 1))


def test_float32_programs_suit_any_plugin():
    a = positive_definite(order=3, dtype=torch.float32).to("xla")
    with compiled_modules() as modules, no_fallback():
        results = [a.inverse(), torch.linalg.cholesky(a), *torch.linalg.qr(a), a.matrix_exp()]
        sum(results).cpu()
    assert modules
    assert not any("f64" in text or "custom_call" in text for text in modules)
