import pytest

from podling.dry_run.cost import Cost
from programs import __main__ as command
from programs import sides
from programs.report import Compiled
from programs.rows import ROWS

JAX = Compiled(Cost(flops=989e12, traffic=3.35e10, network=4.5e9), 100, 1)


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs the command on one row, where Podling's side compiles to what is given."""

    def run(podling, *options):
        monkeypatch.setattr(sides, "libtpu", lambda: None)
        monkeypatch.setattr(sides, "jax_side", lambda *_: JAX)
        monkeypatch.setattr(sides, "podling_side", lambda *_: podling)
        status = command.main(["--rows", "llama-fsdp", "--keep", str(tmp_path), *options])
        return status, *capsys.readouterr()

    return run


def test_a_step_within_the_limits_passes(run):
    status, tables, _ = run(Compiled(Cost(989e12, 1.1 * 3.35e10, 4.5e9), 80, 2))
    assert status == 0
    assert "| llama-fsdp | 1.00 | 1.00 | 1.10 | 1.00 | 0.80 | 2 |" in tables
    assert "NOT compiled for v5e" in tables


@pytest.mark.parametrize(
    ("podling", "problem"),
    [
        (Compiled(Cost(1.06 * 989e12, 3.35e10, 4.5e9), 100, 1), "FLOPs is 1.060"),
        (Compiled(JAX.cost, 116, 1), "Temporaries is 1.160"),
        (Compiled(Cost(989e12, 3.35e10, 0), 100, 1), "Network is only 0.000"),
    ],
)
def test_a_miss_fails(run, podling, problem):
    status, _, errors = run(podling)
    assert status == 1
    assert f"llama-fsdp on h100: {problem}" in errors


def test_a_chip_that_is_asked_for_must_have_a_compiler(run):
    status, _, errors = run(JAX, "--chips", "v6e")
    assert status == 1
    assert "v6e was asked for" in errors


def test_a_side_that_does_not_compile_fails(tmp_path, capsys):
    options = ["--rows", "llama", "--chips", "h100", "--sides", "jax", "--keep", str(tmp_path)]
    assert command.main([*options, "--jax-python", str(tmp_path / "missing")]) == 1
    assert "llama on h100: jax's side did not compile" in capsys.readouterr().err


def test_a_length_changes_the_batch_of_text_and_leaves_images_alone():
    text, images = (ROWS[name].resized(3, 1024, False) for name in ("llama-tensor", "vit-fsdp"))
    assert (text.layers, text.length, text.batch) == (3, 1024, 16)
    assert (images.layers, images.length, images.batch) == (3, 224, 512)
