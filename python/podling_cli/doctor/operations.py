"""Operations in which an accelerator differs most from the CPU that Podling is tested on."""

from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch.nn.functional import scaled_dot_product_attention

from podling import _engine
from podling.runtime import metrics
from podling.runtime.devices import is_xla
from podling_cli.doctor.comparing import compare
from podling_cli.doctor.findings import Finding

Cases = dict[str, Callable[..., torch.Tensor]]

_KERNELS = {"tpu": ("splash_attention", "megablox"), "cuda": ("cudnn_attention",)}
_BFLOAT16 = 3e-2  # a few roundings to 8 bits
_FLOAT64 = 1e-10  # a TPU makes one of two float32, and float32 alone is off by 1e-7


def _random(*shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


def _compare_all(cases: Cases, inputs: list[torch.Tensor], *tolerance: float) -> str:
    moved = [it.to("xla") for it in inputs]
    results = {name: case(*moved) for name, case in cases.items()}  # as one program
    worst = max(compare(it, results[it], case(*inputs), *tolerance) for it, case in cases.items())
    return f"{', '.join(cases)}, " + (f"within {worst:.0e}" if worst else "exactly")


def int64() -> str:
    """A TPU has 32-bit registers."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randint(-(2**55), 2**55, (2, 100), generator=generator)
    cases: Cases = {
        "arithmetic": lambda x, y: (x >> 30) * (y >> 25) + x - y,
        "division": lambda x, y: x // (y >> 20 | 1) + x % 1_000_000_007,
        "bits": lambda x, y: (x << 7) ^ (y & ~x),
        "comparison": lambda x, y: torch.where(x > x + (y >> 54), x, y),
        "sums": lambda x, y: x.cumsum(0) + y.sum(),
        "sorting": lambda x, y: x[y.argsort()],
    }
    return _compare_all(cases, [x, y], 0)


def float64() -> str:
    cases: Cases = {
        "arithmetic": lambda x, y: (x + 1e-9 * y - x) * 1e3 + x / (1 + y * y),
        "functions": lambda x, y: x.exp() + y.abs().sqrt() + (1 + y * y).log(),
        "sums": lambda x, y: x.cumsum(1) + y.sum(),
        "products": lambda x, y: x @ y,
    }
    return _compare_all(cases, _random((64, 64), (64, 64), dtype=torch.float64), _FLOAT64)


def linalg() -> str:
    x, b = _random((2, 48, 48), (2, 48, 8))
    cases: Cases = {
        "solve": torch.linalg.solve,
        "inv": lambda a, _: torch.linalg.inv(a),
        "slogdet": lambda a, _: torch.linalg.slogdet(a)[1],
        "cholesky": lambda a, _: torch.linalg.cholesky(a),
        "solve_triangular": lambda a, b: torch.linalg.solve_triangular(a.triu(), b, upper=True),
        "qr": lambda a, _: torch.linalg.qr(a)[1].abs(),  # the signs are free
        "fft": lambda a, _: torch.view_as_real(torch.fft.rfft(a)),
    }
    return _compare_all(cases, [x @ x.mT / 48 + torch.eye(48), b])


def _compare_gradients(
    name: str, function: Callable[..., torch.Tensor], inputs: list[torch.Tensor]
) -> float:
    """In bfloat16 on the device, and from the same numbers in float32 on the CPU."""

    def results(device: str, dtype: torch.dtype) -> list[torch.Tensor]:
        leaves = [it.bfloat16().to(device, dtype).requires_grad_() for it in inputs]
        y = function(*leaves).float()
        return [y, *(it.float() for it in torch.autograd.grad(y.square().sum(), leaves))]

    pairs = zip(results("xla", torch.bfloat16), results("cpu", torch.float32), strict=True)
    return max(compare(f"{name} or its gradient", *pair, _BFLOAT16) for pair in pairs)


def _causal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def _padded(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    visible = torch.arange(512) < torch.tensor([512, 300]).view(2, 1, 1, 1)
    return scaled_dot_product_attention(q, k, v, visible.to(q.device), enable_gqa=True)


def _grouped(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    sizes = [130, 0, 328, 54]
    if not is_xla(rows):
        return torch.cat([a @ b for a, b in zip(rows.split(sizes), weights, strict=True)])
    ends = torch.tensor(sizes).cumsum(0, dtype=torch.int32)
    return torch._grouped_mm(rows, weights, ends.to(rows.device))


def kernels() -> Finding:
    qkv = _random((2, 4, 512, 128), (2, 2, 512, 128), (2, 2, 512, 128))
    worst = max(
        _compare_gradients("causal attention", _causal, qkv),
        _compare_gradients("padded attention", _padded, qkv),
        _compare_gradients("a grouped product", _grouped, _random((512, 128), (4, 128, 128))),
    )
    wanted = _KERNELS.get(_engine.target().platform, ())
    taken = [name for name in wanted if metrics.counter_value(f"Kernel:{name}")]
    form = f"through {' and '.join(taken)}" if taken else "in the portable form"
    detail = f"Attention and a grouped product in bfloat16, {form}, within {worst:.0e}"
    if len(taken) == len(wanted):
        return Finding("kernels", "ok", detail)
    remedy = "Results are right, but slower. `podling explain` on your script says why."
    if _engine.target().platform == "tpu" and not find_spec("jax"):
        remedy = "A TPU's kernels come from JAX. Run: pip install 'podling[tpu]'"
    missing = " and ".join(name for name in wanted if name not in taken)
    return Finding("kernels", "warning", f"{detail}. {missing} was not taken.", remedy)
