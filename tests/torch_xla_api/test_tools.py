"""Module paths, and the helpers of `debug` and `utils`."""

import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.utils.utils as xu
from support.parity import run_python
from torch_xla.debug import graph_saver, metrics, metrics_saver, model_comparator
from torch_xla.debug import metrics_compare_utils as mcu
from torch_xla.distributed.fsdp import wrap
from torch_xla.distributed.parallel_loader import ParallelLoader
from torch_xla.utils import checkpoint, checkpoint_tagger, closures, keyd_queue

long = pytest.mark.long


@pytest.mark.parametrize(
    ("path", "home"),
    [
        ("amp.autocast_mode.autocast", "amp"),
        ("amp.syncfree.adamw.AdamW", "amp.syncfree"),
        ("distributed.spmd.xla_sharded_tensor.XLAShard", "distributed.spmd"),
        ("experimental.eager.eager_mode", "experimental"),
        ("experimental.distributed_checkpoint.util.prime_optimizer", None),
        ("save_as_stablehlo", "stablehlo"),
        ("tpu", "_internal"),
    ],
)
def test_other_paths_of_a_name(path, home):
    module, _, name = f"torch_xla.{path}".rpartition(".")
    home = f"torch_xla.{home}" if home else module.rpartition(".")[0]
    found, expected = (getattr(importlib.import_module(it), name) for it in (module, home))
    assert found is expected


def test_reports_are_parsed_and_compared():
    theirs = (
        "Metric: CompileTime\n  TotalSamples: 2\n  Accumulator: 01m02s003ms500.000us\n"
        "  Percentiles: 1%=020.000us; 99%=01s\nMetric: InboundData\n  Accumulator: 1.50GB\n"
        "Counter: MarkStep\n  Value: {}\n"
    )
    assert mcu.parse_metrics_report(theirs.format(7)) == pytest.approx(
        {
            "CompileTime__TotalSamples": 2,
            "CompileTime__Accumulator_sec": 62.0035,
            "CompileTime__Percentile_1_sec": 2e-5,
            "CompileTime__Percentile_99_sec": 1,
            "InboundData__Accumulator_mb": 1500,
            "MarkStep__Value": 7,
        }
    )
    points = mcu.get_data_points_from_metrics_reports([theirs.format(4), "", theirs.format(6)])
    assert points["MarkStep__Value"] == [4, None, 6]
    assert not mcu.compare_metrics(points, theirs.format(7))
    worse = theirs.format(8) + "Counter: aten::unique\n  Value: 1\n"
    lines = mcu.compare_metrics(points, worse).splitlines()
    assert [it.split()[0] for it in lines] == ["MarkStep__Value", "aten::unique__Value"]
    assert not mcu.compare_metrics(points, theirs.format(8), {"MarkStep__Value_expression": "v<9"})


def test_podlings_own_report_is_saved_and_parsed(tmp_path, capsys):
    assert (torch.ones(2).to("xla") + 1).tolist() == [2, 2]
    torch_xla.sync(wait=True)
    metrics_saver.save_metrics(str(tmp_path / "metrics"))
    parsed = mcu.parse_metrics_report((tmp_path / "metrics").read_text())
    count, nanoseconds, _ = metrics.metric_data("ExecuteTime")
    assert parsed["ExecuteTime__TotalSamples"] == count
    assert parsed["ExecuteTime__Accumulator_sec"] == pytest.approx(nanoseconds / 1e9, abs=1e-6)
    assert "InboundData__Accumulator_mb" in parsed
    metrics_saver.save_metrics("STDOUT")
    assert "Metric: ExecuteTime" in capsys.readouterr().out


def test_two_runs_are_compared(tmp_path):
    x = torch.tensor([1.0, float("nan"), float("inf"), 4.0])
    try:
        for device in ("cpu", "xla"):
            model_comparator.configure(tmp_path / device)
            for step in range(2):
                model_comparator.save("x", x.to(device), step)
    finally:
        model_comparator.configure(None)
    assert not model_comparator.compare(tmp_path / "cpu", tmp_path / "xla")
    torch.save(torch.tensor([1.5, 2.0, 3.0, 4.0]), tmp_path / "xla/step-1/x.0")
    (tmp_path / "xla/step-0/x.0").unlink()
    lines = model_comparator.compare(tmp_path / "cpu", tmp_path / "xla", max_diffs=2).splitlines()
    assert lines[0].endswith("xla/step-0/x.0 is missing")
    assert lines[2:] == ["[1]: nan and 2.0", "[2]: inf and 3.0", "and 1 more"]
    assert model_comparator.compare_tensors(x[0], x[3]) == "[]: 1.0 and 4.0\n"


@pytest.mark.parametrize("form", ["text", *(pytest.param(it, marks=long) for it in ("hlo", "dot"))])
def test_graphs_are_saved(form, tmp_path, monkeypatch):
    monkeypatch.setenv("SAVE_GRAPH_FMT", form)
    for function in (torch.tanh, torch.sin):
        graph_saver.save_tensors_graph(tmp_path, form, [function(torch.ones(2).to("xla"))])
    first, second = (it.read_text() for it in sorted(tmp_path.iterdir()))
    assert "tanh" in first
    assert "tanh" not in second
    assert "sine" in second


def test_queues():
    keyed, plain = keyd_queue.KeydQueue(1), keyd_queue.Queue(1)
    with ThreadPoolExecutor(2) as pool:
        pool.submit(lambda: [keyed.put(it, it * 2) for it in "ab"])
        pool.submit(lambda: [*map(plain.put, range(4)), plain.close_write()])
        assert [keyed.get("b"), keyed.get("a")] == ["bb", "aa"]
        assert list(iter(plain.get, None)) == [0, 1, 2, 3]
    keyed.close()
    keyed.put("c", 1)
    assert keyed.get("c") is None


def test_a_checkpoint_goes_with_its_last_tag():
    removed = []
    tagger = checkpoint_tagger.CheckpointTagger(removed.append)
    for name, path in (("best", "1"), ("last", "1"), ("last", "2"), ("last", "2")):
        tagger.tag(name, path)
    tagger = tagger.load_from_json(tagger.save_to_json(), removed.append)
    assert not removed
    tagger.tag("best", "2")
    assert (removed, tagger.tags) == (["1"], {"best": "2", "last": "2"})


def test_closures_run_in_order_and_their_errors_come_back():
    handler, seen, done = closures.AsyncClosureHandler(), [], threading.Event()
    handler.run_all([lambda: seen.append(1), lambda: seen.append(2)])
    handler.run(lambda: done.wait() / 0)
    handler.run(after := lambda: seen.append(3))
    done.set()
    with pytest.raises(RuntimeError, match="earlier closure"):
        handler.run_all([after] * 200)
    assert seen[:2] == [1, 2]


def test_nested_tensors_are_converted_at_once_and_checked():
    calls, x = [], torch.arange(4.0)

    def upload(tensors):
        calls.append(len(tensors))
        return [it.to("xla") for it in tensors]

    moved = xm.ToXlaTensorArena(upload, torch.is_tensor).transform({"a": [x, 1, x], "b": x + 1})
    assert calls == [2]
    assert moved["a"][0] is moved["a"][2]
    assert moved["b"].is_xla
    assert moved["b"].tolist() == [1, 2, 3, 4]
    xm.check_view_sharing(moved)
    with pytest.raises(RuntimeError, match="share memory"):
        xm.check_view_sharing([moved, moved["b"][1:]])


def test_batches_that_make_their_tensors_anew_keep_their_own():
    class Rows(xu.DataWrapper):
        def __init__(self, matrix):
            self.matrix = matrix

        def get_tensors(self):
            return list(self.matrix.unbind())

        def from_tensors(self, tensors):
            return Rows(torch.stack(tensors))

    whole = torch.arange(48).view(8, 2, 3)
    batches = list(map(Rows, whole))
    arena = xm.ToXlaTensorArena(lambda tensors: [-it for it in tensors], torch.is_tensor)
    rewritten = xu.for_each_instance_rewrite(batches, torch.is_tensor, torch.neg)
    for found in rewritten, arena.transform(batches):
        assert torch.stack([it.matrix for it in found]).equal(-whole)


def test_loaders_can_be_stepped_by_hand():
    samples = xu.FnDataGenerator(torch.neg, 2, torch.ones, count=3)
    assert samples.next()[1].tolist() == [[-1], [-1]]
    assert len(list(samples)) == 3
    loader = ParallelLoader([torch.tensor(i) for i in range(3)], ["xla:0"])
    assert loader.per_device_samples() == 3
    assert loader.per_device_loader("xla:0").next().item() == 0
    assert [loader.next_item("xla:0") for _ in range(4)] == [1, 2, None, None]
    assert loader.send_cpu_data_to_device([torch.ones(1)], "xla:0")[0].is_xla


@long
def test_recursive_wrap():
    def policy(module, recurse, unwrapped_params):
        return recurse or unwrapped_params > 10

    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 4)])
    _, count = wrap.recursive_wrap(model, policy, nn.Sequential, {model[2]}, set(), True)
    assert [type(it) for it in model] == [nn.Sequential, nn.Linear, nn.Linear]
    assert count == 20


@long
def test_checkpoint_function_and_generator_states():
    x = torch.randn(8, requires_grad=True)
    y = x.detach().to("xla").requires_grad_()
    checkpoint.CheckpointFunction.apply(torch.sin, True, y).sum().backward()
    torch.testing.assert_close(y.grad.cpu(), x.detach().cos())
    states = checkpoint.get_device_states(y, 1)
    drawn = torch.rand_like(y).tolist()
    checkpoint.set_device_states(*states)
    assert torch.rand_like(y).tolist() == drawn


@long
def test_reached_preemption_is_a_method_and_a_flag(tmp_path):
    from torch_xla.experimental.distributed_checkpoint.manager import CheckpointManager

    manager = CheckpointManager(tmp_path, 1, chkpt_on_preemption=False)
    assert not manager.reached_preemption
    with pytest.raises(AssertionError, match="chkpt_on_preemption"):
        manager.reached_preemption(0)
    script = f"""
        import os, signal
        from torch_xla.experimental.distributed_checkpoint import CheckpointManager
        manager = CheckpointManager({str(tmp_path)!r}, 1)
        print(manager.reached_preemption(0), flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
        print(any(map(manager.reached_preemption, range(1, 9))), flush=True)
        os._exit(0)
    """
    done = run_python(script)
    assert done.stdout.split() == ["False", "True"], done.stderr
