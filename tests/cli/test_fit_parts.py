"""The parts of `podling fit` that need no second PyTorch."""

import math
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from jaxlib import xla_client

import torch_xla
from podling import _engine
from podling.dry_run import arrays, client, programs, targets
from podling.dry_run.journal import Journal, Settings
from podling.job import compiles
from podling.runtime import plugins
from podling_cli.fit import findings, text
from podling_cli.fit.command import fit
from podling_host.base.errors import CommandError
from support.isolation import needs_isolation

TPU = targets.parse("v5e-4")
GIB = 2**30


@needs_isolation
@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (["true"], {"target": "v9-8"}, r"'v9-8' is not a known target. .*h100-8.*v5e-1, -4, -8"),
        (["true"], {"price": 1}, "needs both --price and --steps"),
        (["true"], {"price": math.nan, "steps": 1}, "expected a --price from 0"),
        (["true"], {"price": 1, "steps": 0}, "--steps from 1"),
        (["true"], {"hlo": Path(__file__)}, "--hlo cannot write in .*test_fit_parts.py"),
        (["no such program"], {}, "cannot start 'no such program'"),
        (["true"], {}, "never used an xla device"),
        ([sys.executable, "-c", "1 / 0"], {}, r"(?s)failed with status 1.*\| ZeroDivisionError"),
        (["sh", "-c", "kill -9 $$"], {}, "failed with signal 9"),
    ],
)
def test_bad_input(command, options, message):
    options = dict(options)
    settings = Settings(options.pop("target", "v5e-8"))
    with pytest.raises(CommandError, match=message) as raised:
        fit(command, settings, **options)
    assert raised.value.status == 2


@pytest.fixture
def recipes(monkeypatch):
    seen = []
    monkeypatch.setattr(compiles, "observers", [lambda it: nullcontext(seen.append(it))])
    return seen


def test_the_engine_gives_a_programs_signature(recipes):
    table, index = torch.ones(7, 3, dtype=torch.bfloat16).to("xla"), torch.tensor([1]).to("xla")
    torch_xla.sync()
    table.neg_()
    _row = table[index].to(torch.complex64)
    torch_xla.sync(wait=True)
    found = recipes[-1].signature
    assert [it.shard_bytes for it in arrays.arrays_of(found.arguments)] == [42, 8, 4]
    assert [it.shard_bytes for it in arrays.arrays_of(found.results)] == [42, 24, 4]
    assert (found.aliased, found.undecided, found.has_status) == ([0], [], True)


def test_an_integer_result_does_not_pass_for_the_status(recipes):
    chosen, x = torch.tensor([True]).to("xla"), torch.ones(1, dtype=torch.int32).to("xla")
    torch_xla.sync()
    _number = torch.where(chosen.any(), x.max(), x.min() - 7)
    torch_xla.sync(wait=True)
    found = recipes[-1].signature
    assert ([it.dtype for it in found.results], found.has_status) == (["i32"], False)


def module_of_product():
    left, right = torch.ones(5, 3, 7).to("xla"), torch.ones(5, 7, 11).to("xla")
    torch_xla.sync()
    _engine.start_keeping_modules()
    _product = left @ right
    torch_xla.sync(wait=True)
    return _engine.stop_keeping_modules()[0]


def test_counts_the_arithmetic_of_a_convolution_and_of_its_gradients(recipes):
    x = torch.ones(2, 4, 8, 8).to("xla").requires_grad_()
    layer = torch.nn.Conv2d(4, 6, 2, stride=2, groups=2, bias=False).to("xla")
    torch_xla.sync()
    y = layer(x)
    y.sum().backward()
    torch_xla.sync(wait=True)
    forward = 2 * y.numel() * layer.weight[0].numel()
    assert recipes[-1].signature.product_flops == 3 * forward


def test_the_dumped_plan_agrees_with_the_finished_program(tmp_path):
    weight, x = torch.ones(8, 8).to("xla"), torch.ones(3, 8).to("xla")
    torch_xla.sync()
    _engine.start_keeping_modules()
    y = (x @ weight).sin() @ weight.T
    weight -= x.T @ y
    torch_xla.sync(wait=True)
    compiler = _engine.OfflineCompiler(str(plugins._PLUGINS["CPU"].find()), None, {})
    options = xla_client.CompileOptions.ParseFromString(
        _engine.CompileOptions([0], False, False).serialize()
    )
    options.env_option_overrides = [("xla_dump_to", str(tmp_path)), ("xla_dump_hlo_as_proto", True)]
    whole = compiler.compile(*_engine.stop_keeping_modules(), options.SerializeAsString())
    (path,) = tmp_path.glob("*after_optimizations.hlo.pb")
    dump = path.read_bytes()
    planned = _engine.analyze_dump(dump)
    for name in ("argument_bytes", "result_bytes", "alias_bytes", "temporary_bytes"):
        assert planned[name] == whole[name] > 0
    assert sorted(planned["instructions"]) == sorted(whole["instructions"])
    assert not any(_engine.analyze_dump(dump[:length]) for length in range(len(dump)))


def test_a_large_program_is_compiled_only_if_it_repeats_or_nothing_does(tmp_path, recipes):
    class Compiler:
        def compile(self, module, options):
            compiled.append(options)
            return {"temporary_bytes": 1, "flops": 0, "hlo": ""}

    def start():
        return programs.Programs(journal, Compiler(), TPU)

    journal, compiled = Journal.create(tmp_path, Settings("v5e-4", True, 0)), []
    small = module_of_product()
    signature = recipes[-1].signature
    large = small + "\n" * 10_000
    run = start()
    run.before_run(run.add(small, "small", signature))
    run.before_run(run.add(large, "once", signature))
    run.steps = 1
    run.before_run(repeating := run.add(large, "repeating", signature))
    assert compiled == ["small"]
    run.steps = 2
    run.before_run(repeating)
    run.before_run(repeating)
    run.finish()
    assert compiled == ["small", "repeating"]
    assert journal.news()[-1]["flops"] == 2 * 5 * 3 * 7 * 11

    run = start()
    run.steps = 1
    run.before_run(run.add(large, "only", signature))
    run.finish()
    assert compiled[2:] == ["only"]


@pytest.mark.parametrize(
    ("name", "dtype", "value", "expected"),
    [
        ("bf16", torch.bfloat16, math.nan, math.nan),
        ("complex<f32>", torch.complex64, 2, 2),
        ("i1", torch.bool, math.nan, False),
        ("i1", torch.bool, 256, True),
        ("i64", torch.int64, -3, -3),
    ],
)
def test_placeholders(name, dtype, value, expected):
    data = bytearray(dtype.itemsize * 70_000)
    client._fill(memoryview(data), client._placeholder(name, value))
    found = torch.frombuffer(data, dtype=dtype)
    torch.testing.assert_close(found, torch.full_like(found, expected), equal_nan=True)


def journal(*temporaries, idle=0, end="steady", name="weight", compiler="libtpu"):
    """One program before the first step, and then one in each."""
    events = [{"kind": "start", "compiler": compiler}, {"kind": "names", "names": [[[4], name]]}]
    tensor = {"dtype": "f32", "shape": [4], "shape_per_device": [1], "bytes_per_device": 4}
    for number, size in enumerate(temporaries):
        program = {"argument_bytes": 3 * GIB, "result_bytes": 3 * GIB, "alias_bytes": 2 * GIB}
        program |= {"temporary_bytes": size * GIB, "code_bytes": 0, "flops": 197e12 * number}
        program |= {
            "collective_bytes": {},
            "compiled": True,
            "too_large": False,
            "has_loops": False,
            "mode": "spmd",
        }
        program["tensors"] = [tensor | {"count": 1, "name": None}]
        events.append({"kind": "program", "number": number, **program})
        events.append({"kind": "run", "program": number, "idle_bytes": idle, "copied_bytes": 0})
        events.append({"kind": "step"})
    return [*events, {"kind": "end", "reason": end, "detail": "status 1"}]


def test_every_program_and_every_tensor_on_the_device_counts():
    assert findings.draw(journal(12, 1, 1), TPU, "")["notes"][0].startswith("It is tight")
    assert not findings.draw(journal(12, 1, 1, idle=1), TPU, "")["fits"]
    found = findings.draw(journal(13, 1, 1), TPU, "")
    assert (found["fits"], found["memory"]["step"]) == (False, 0)
    assert found["step"]["memory"]["peak_bytes"] == 5 * GIB
    assert findings.with_cost(found, TPU, 1, 1)["cost"] is None


def test_a_failure_leaves_only_the_answer_no():
    with pytest.raises(CommandError, match="failed with status 1"):
        findings.draw(journal(1, 1, 1, end="failed"), TPU, "")
    assert not findings.draw(journal(13, end="failed"), TPU, "")["fits"]


def test_the_report():
    found = findings.draw(journal(1, 2, 1, name="a\x1b[2J\n"), TPU, "")
    report = text.render(findings.with_cost(found, TPU, 1.25, 3600))
    assert report.startswith("Fits on v5e-4: 6 GiB of 16 GiB on each device.\n")
    assert "at least 2000 ms" in report
    assert "at least 10.00 for 3,600 steps: 2 hours of 4 chip(s)" in report
    assert r"1 x f32 [4], split into [1], shaped like a\x1b[2J\n" in report


@pytest.mark.parametrize(("compiler", "temporaries"), [("cuda", 72), ("cpu", 80)])
def test_a_report_for_gpus_speaks_of_no_tpu(compiler, temporaries):
    events = journal(1, temporaries, 1, compiler=compiler)
    report = text.render(findings.draw(events, targets.parse("h100-8"), ""))
    assert f"{temporaries + 4} GiB of 79.11 GiB on each device" in report
    assert ("podling[cuda]" if compiler == "cpu" else "the GPU's runtime") in report
    assert "tpu" not in report.lower()
