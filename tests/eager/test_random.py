"""Seeded, so that each test sees the same sample on every run."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import torch_xla
import torch_xla.core.xla_model as xm
from support.parity import compiled_modules, compiles, no_fallback

COUNT = 20_000
# A right sampler falls below this p-value once in 10,000 seeds.
SIGNIFICANCE = 1e-4


@pytest.fixture(autouse=True)
def seeded_and_on_the_device():
    torch.manual_seed(0)
    with no_fallback():
        yield


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape or COUNT, dtype=dtype, device="xla")


def full(value, dtype=torch.float32):
    return torch.full((COUNT,), value, dtype=dtype).to("xla")


def assert_continuous(sample, law):
    assert sample.is_xla
    assert stats.kstest(sample.cpu().double().flatten(), law.cdf).pvalue > SIGNIFICANCE


def assert_discrete(sample, law):
    values = sample.cpu().double().flatten()
    assert torch.equal(values, values.round())
    assert (law.pmf(values) > 0).all()
    # Spreading each value over its step of the distribution function makes it uniform.
    spread = law.cdf(values - 1) + torch.rand(len(values)).numpy() * law.pmf(values)
    assert stats.kstest(spread, "uniform").pvalue > SIGNIFICANCE


def categorical(weights):
    return stats.rv_discrete(values=(range(len(weights)), [w / sum(weights) for w in weights]))


CONTINUOUS = {
    "rand": (lambda: torch.rand(100, 200, device="xla"), stats.uniform()),
    "uniform": (lambda: empty(dtype=torch.float64).uniform_(-3, 5), stats.uniform(-3, 8)),
    "randn": (lambda: torch.randn(COUNT, device="xla"), stats.norm()),
    "complex": (
        lambda: torch.view_as_real(torch.randn(COUNT, dtype=torch.cfloat, device="xla")),
        stats.norm(0, math.sqrt(0.5)),
    ),
    "normal of means": (lambda: torch.normal(full(2.0), 3.0), stats.norm(2, 3)),
    "normal of deviations": (lambda: torch.normal(2.0, full(3.0)), stats.norm(2, 3)),
    "normal of both": (lambda: torch.normal(full(2.0)[:1], full(3.0)), stats.norm(2, 3)),
    "exponential": (lambda: empty().exponential_(4), stats.expon(scale=0.25)),
    "log_normal": (lambda: empty().log_normal_(1, 0.5), stats.lognorm(0.5, scale=math.e)),
    "cauchy": (lambda: empty().cauchy_(1, 2), stats.cauchy(1, 2)),
    "rrelu": (lambda: F.rrelu(full(-1.0), 0.25, 0.75, training=True), stats.uniform(-0.75, 0.5)),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_distribution(name):
    draw, law = CONTINUOUS[name]
    assert_continuous(draw(), law)


DISCRETE = {
    "bernoulli": (lambda: empty(dtype=torch.bool).bernoulli_(0.3), stats.bernoulli(0.3)),
    "bernoulli of a tensor": (lambda: torch.bernoulli(full(0.75).half()), stats.bernoulli(0.75)),
    "bernoulli into": (
        lambda: empty(2, COUNT, dtype=torch.int8).bernoulli_(full(0.1)),
        stats.bernoulli(0.1),
    ),
    "randint": (lambda: torch.randint(-3, 4, (COUNT,), device="xla"), stats.randint(-3, 4)),
    "randint of floats": (lambda: empty().random_(1000), stats.randint(0, 1000)),
    "random_ of int8": (lambda: empty(dtype=torch.int8).random_(), stats.randint(0, 128)),
    "random_ of bool": (lambda: empty(dtype=torch.bool).random_(), stats.randint(0, 2)),
    "random_ from": (lambda: empty(dtype=torch.uint8).random_(250, None), stats.randint(250, 256)),
    "geometric": (lambda: empty(dtype=torch.int64).geometric_(0.2), stats.geom(0.2)),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_distribution(name):
    draw, law = DISCRETE[name]
    assert_discrete(draw(), law)


@pytest.mark.parametrize("alpha", [0.2, 1.0, 7.5, 1e6])
def test_gamma(alpha):
    assert_continuous(torch._standard_gamma(full(alpha)), stats.gamma(alpha))


def test_dirichlet():
    alphas = torch.tensor([[0.5, 2.0, 3.0], [1e-3, 1e-3, 1e-3]]).repeat(COUNT // 2, 1, 1)
    sample = torch._sample_dirichlet(alphas.to("xla"))
    assert_continuous(sample[:, 0, 0], stats.beta(0.5, 5.0))
    torch.testing.assert_close(sample.cpu().sum(-1), torch.ones(COUNT // 2, 2))


@pytest.mark.parametrize("rate", [0.0, 0.3, 9.9, 10.0, 250.0, 4e6])
def test_poisson(rate):
    assert_discrete(torch.poisson(full(rate)), stats.poisson(rate))


@pytest.mark.parametrize(
    ("count", "p"), [(0, 0.5), (5, 0.0), (5, 1.0), (12, 0.7), (20, 0.5), (900, 0.9), (4e6, 0.25)]
)
def test_binomial(count, p):
    assert_discrete(torch.binomial(full(count), full(p)), stats.binom(int(count), p))


def test_integers_reach_the_ends_of_int64():
    low = 2**63 - 4
    assert set(torch.randint(low, low + 3, (64,), device="xla").tolist()) == {low, low + 1, low + 2}
    everything = empty(dtype=torch.int64).random_(-(2**63), None)
    assert_continuous(everything, stats.uniform(-(2.0**63), 2.0**64))


def test_rounding_does_not_leave_the_range():
    drawn = empty(dtype=torch.bfloat16).random_(1001, 1023).cpu()
    assert set(drawn.tolist()) == {1004, 1008, 1012, 1016, 1020}
    assert empty(dtype=torch.bfloat16).uniform_(1, 2).cpu().max() < 2


def test_randperm():
    order = torch.randperm(COUNT, device="xla").cpu()
    assert torch.equal(order.sort().values, torch.arange(COUNT))
    assert stats.spearmanr(order, torch.arange(COUNT)).pvalue > SIGNIFICANCE
    assert torch.randperm(0, device="xla").shape == (0,)
    assert sorted(torch.randperm(3, dtype=torch.half, device="xla").tolist()) == [0, 1, 2]


WEIGHTS = [0.0, 3.0, 0.0, 1.0, 6.0, 0.0]


def test_multinomial_with_replacement():
    rows = torch.tensor([WEIGHTS, WEIGHTS[::-1]], device="xla")
    sample = torch.multinomial(rows, COUNT, replacement=True).cpu()
    assert sample.dtype == torch.int64
    assert_discrete(sample[0], categorical(WEIGHTS))
    assert_discrete(sample[1], categorical(WEIGHTS[::-1]))


def test_multinomial_without_replacement():
    rows = torch.tensor(WEIGHTS, device="xla").expand(COUNT, -1)
    assert_discrete(torch.multinomial(rows, 1), categorical(WEIGHTS))
    picks = torch.multinomial(rows, 3).cpu()
    assert (picks.sort().values == torch.tensor([1, 3, 4])).all()
    assert_discrete(picks[:, 0], categorical(WEIGHTS))
    assert_discrete(picks[picks[:, 0] == 4, 1], categorical([0, 3, 0, 1]))


@pytest.mark.parametrize("drop", [F.dropout, lambda x, p: torch.native_dropout(x, p, True)[0]])
def test_dropout_and_its_gradient_share_a_mask(drop):
    x = full(1.0).requires_grad_()
    y = drop(x, 0.75)
    y.sum().backward()
    assert_discrete(y.detach().cpu() / 4, stats.bernoulli(0.25))
    assert torch.equal(x.grad.cpu(), y.cpu())
    assert not drop(x, 1.0).cpu().any()


def test_rrelu_has_the_gradient_of_its_slopes():
    x = torch.linspace(-1, 1, 50).to("xla").requires_grad_()
    y = F.rrelu(x, training=True)
    y.sum().backward()
    torch.testing.assert_close(x.grad.cpu() * x.cpu(), y.cpu())


def test_draws_are_independent():
    pairs = torch.stack([torch.rand(COUNT, device="xla") for _ in range(2)]).cpu()
    torch.manual_seed(1)
    other_seed = torch.rand(COUNT, device="xla").cpu()
    for a, b in [pairs, (pairs[0][1:], pairs[0][:-1]), *((row, other_seed) for row in pairs)]:
        assert stats.pearsonr(a, b).pvalue > SIGNIFICANCE


def test_a_draw_into_a_view_leaves_the_rest():
    grid = torch.zeros(4, 6, device="xla")
    grid[:, ::2].uniform_(1, 2)
    assert grid.cpu().ne(0).tolist() == [[True, False] * 3] * 4


def test_new_draws_and_parameters_compile_nothing_and_use_no_float64():
    weights = torch.ones(8).to("xla")

    def step(i):
        drawn = [
            F.dropout(weights, 0.1 * i),
            torch.native_dropout(weights, 0.1 * i, True)[0],
            torch.randint(-i, 10 * i, (8,), device="xla"),
            torch.normal(weights, 0.5 * i),
            empty(8).exponential_(i + 0.5),
            torch.multinomial(weights, 1),
            torch.poisson(weights),
        ]
        torch_xla.sync(wait=True)
        return drawn

    with compiled_modules() as modules:
        step(1)
    assert modules
    assert not any("f64" in text for text in modules)
    before = compiles()
    step(2)
    torch.manual_seed(5)
    step(3)
    assert compiles() == before


@pytest.mark.parametrize(
    ("draw", "complaint"),
    [
        (lambda x: x.bernoulli_(1.5), r"p to be in \[0, 1\]"),
        (lambda x: x.uniform_(2, 1), "from=2 > to=1"),
        (lambda x: x.normal_(0, -1), "std >= 0.0"),
        (lambda x: x.exponential_(0), "lambda > 0.0"),
        (lambda x: x.geometric_(1), r"p to be in \(0, 1\)"),
        (lambda x: x.random_(3, 3), "'from' to be less than 'to'"),
        (lambda x: x.byte().random_(257), "to - 1 is out of bounds"),
        (lambda x: torch.bernoulli(x + 2), "bernoulli|p_in"),
        (lambda x: torch.normal(0.0, x - 1), "all elements of std >= 0.0"),
        (lambda x: torch.poisson(x - 1), "invalid Poisson rate"),
        (lambda x: torch.multinomial(x, 1), "sum of probabilities <= 0"),
        (lambda x: torch.multinomial(x - 1, 1), "element < 0"),
        (lambda x: torch.multinomial(x + 1, 5), "without replacement"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_bad_parameters_raise(draw, complaint, device):
    with pytest.raises(RuntimeError, match=complaint):
        draw(torch.zeros(4).to(device)).cpu()


def draw(**keywords):
    return torch.rand(16, device="xla", **keywords).tolist()


@pytest.mark.parametrize(
    "seed", [torch.manual_seed, torch.xla.manual_seed, torch_xla.manual_seed, xm.set_rng_state]
)
def test_a_seed_decides_the_stream(seed):
    seed(3)
    first, second = draw(), draw()
    seed(3)
    assert [draw(), draw()] == [first, second] != [first, first]
    seed(4)
    assert draw() not in (first, second)


def test_cuts_do_not_change_the_stream():
    together = [torch.rand(16, device="xla") for _ in range(3)]
    torch.manual_seed(0)
    assert [draw() for _ in range(3)] == [t.tolist() for t in together]


def test_a_private_generator_has_its_own_stream():
    generator = torch.Generator("xla").manual_seed(9)
    assert (generator.device.type, generator.initial_seed()) == ("xla", 9)
    default = xm.get_rng_state()
    draw(generator=generator)
    twins = [copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))]
    twins.append(torch.Generator("xla").set_state(generator.get_state()))
    assert [draw(generator=twin) for twin in twins] == [draw(generator=generator)] * 3
    assert xm.get_rng_state() == default


@pytest.mark.parametrize("module", [torch.xla, xm])
def test_a_saved_state_restores_the_stream(module):
    draw()
    state = module.get_rng_state()
    expected = [draw(), draw()]
    module.set_rng_state(state)
    assert [draw(), draw()] == expected


def test_the_integer_state_fits_a_tensor():
    xm.set_rng_state(12)
    assert xm.get_rng_state() == 12
    for _ in range(8):
        draw()
        assert torch.tensor(xm.get_rng_state()).item() == xm.get_rng_state()


def test_the_state_of_another_device_is_refused():
    with pytest.raises(RuntimeError, match="saved from another device"):
        torch.xla.set_rng_state(torch.get_rng_state())


@pytest.mark.parametrize(
    "fork",
    [xm.fork_rng, torch.random.fork_rng, lambda: torch.random.fork_rng([0], device_type="xla")],
)
def test_fork_rng(fork):
    draw()
    with fork():
        inside = draw()
        torch.manual_seed(1)
    assert draw() == inside
    assert torch.xla.initial_seed() == 0
