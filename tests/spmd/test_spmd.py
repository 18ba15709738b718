"""One program over four or eight devices of the PJRT plugin, or over two processes."""

import contextlib
import copy
import functools
import io
import re

import pytest
import torch
from jaxlib import xla_client

import podling
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
import vit_spmd.train as vit_spmd
from podling import _engine
from support import workload
from support.jobs import Job
from support.parity import compiled_modules, no_fallback
from torch_xla.debug import metrics
from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.distributed.spmd.debugging import visualize_tensor_sharding
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel
from vit_spmd.model import Block

four = Job(__file__, "spmd", 4)
eight = Job(__file__, "spmd", 8)
two_processes = Job(__file__, "hosts", 4)


def square(order=range(4)):
    return xs.Mesh(list(order), (2, 2), ("x", "y"))


def grid(rows=4, columns=6):
    return torch.arange(float(rows * columns)).view(rows, columns)


def spec_of(tensor):
    return podling.sharding_report(tensor).tensors[0].spec


def loader(mesh, data):
    spec = xs.ShardingSpec(mesh, ("fsdp", None, None, None))
    return MpDeviceLoader(data, "xla", input_sharding=spec)


def compile_with_jaxlib(module, count):
    """jaxlib is a second XLA, and shows the program that it makes."""
    client = xla_client.make_cpu_client(num_devices=count)
    options = _engine.CompileOptions(range(count), count > 1, False).serialize()
    parsed = xla_client.CompileOptions.ParseFromString(options)
    return client.compile_and_load(module, client.devices(), parsed)


def collectives_in(program):
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return set(re.findall(rf" ({kinds})(?:-start)?\(", program.hlo_modules()[0].to_string()))


@four
def test_the_device_may_be_used_before_use_spmd():
    computed, pending, other = grid().to("xla") + 1, grid().to("xla"), grid().to("xla:1")
    torch_xla.sync()
    pending = pending * 2
    with pytest.raises(RuntimeError, match=r"Call torch_xla\.runtime\.use_spmd\(\) first"):
        xs.mark_sharding(computed, square(), ("x", "y"))
    xr.use_spmd()
    xs.mark_sharding(computed, square(), ("x", "y"))
    assert torch.equal((computed + pending).cpu(), 3 * grid() + 1)
    assert (xr.is_spmd(), torch_xla.device_count(), xr.world_size()) == (True, 1, 1)
    assert xr.global_runtime_device_count() == 4
    with pytest.raises(RuntimeError, match="there is no xla:1"):
        other + 1
    with pytest.raises(RuntimeError, match="SPMD drives all"):
        torch_xla.launch(print)


@four
def test_shards_hold_what_the_spec_says():
    for order in (range(4), (3, 1, 0, 2)):
        for spec, text in [
            (("x", "y"), "{devices=[2,2]A,B,C,D}"),
            ((1, 0), "{devices=[2,2]A,C,B,D}"),
            ((("y", "x"), None), "{devices=[4,1]A,C,B,D}"),
            ((None, "x"), "{devices=[1,2,2]"),
            ((None, None), "{replicated}"),
        ]:
            for computed in (False, True):
                x = grid().to("xla") * 1 if computed else grid().to("xla")
                marked = xs.mark_sharding(x, square(order), spec)
                expected = text.translate(dict(zip(b"ABCD", map(str, order), strict=True)))
                assert marked.sharding_spec.startswith(expected), marked.sharding_spec
                assert marked.global_tensor is x
                shards = marked.local_shards
                assert [shard.shard_device for shard in shards] == [f"CPU:{i}" for i in range(4)]
                for shard in shards:
                    index = shard.indices if shard.indices is ... else tuple(shard.indices)
                    assert torch.equal(shard.data, grid()[index])
                assert type(doubled := marked * 2) is torch.Tensor
                assert torch.equal(doubled.cpu(), grid() * 2)


@four
def test_results_follow_their_operands_and_feed_later_steps():
    x = xs.mark_sharding(grid().to("xla"), square((3, 1, 0, 2)), ("x", "y"))
    y = x.T.contiguous() + 1
    assert spec_of(y) == ("y", "x")
    assert spec_of(total := y.sum(1)) == ("y",)
    assert torch.equal(total.cpu(), (grid().T + 1).sum(1))


@four
def test_marks_are_inherited_and_survive_writes():
    x = grid().to("xla")
    xs.mark_sharding(x, square(), ("x", None))
    copies = [x.clone(), torch.zeros_like(x), torch.rand_like(x), x.double(), copy.deepcopy(x)]
    other = xs.mark_sharding(grid().to("xla"), square(), (None, "y"))
    for write in (
        lambda: x.copy_(grid() + 1),
        lambda: x.copy_(other),
        lambda: x.add_(other),
        lambda: x.view(-1).mul_(2),
        lambda: x[1].zero_(),
    ):
        write()
        assert spec_of(x) == ("x", None)
    assert [spec_of(it) for it in copies] == [("x", None)] * 5
    assert torch.equal(x.cpu(), (grid() * 4).index_fill(0, torch.tensor(1), 0))
    assert spec_of(xs.clear_sharding(x)) == spec_of(x.add_(other)) == (None, None)


@four
def test_a_weight_with_new_data_and_uneven_rows_stays_split():
    weight = torch.nn.Parameter(grid(5).to("xla"), requires_grad=False)
    xs.mark_sharding(weight, square(), (("x", "y"), None))
    weight.data = -grid(5).to("xla")
    weight.requires_grad_().square().sum().backward()
    shards = xs.XLAShardedTensor(weight.grad).local_shards
    assert [(len(it.data), len(it.unpadded_data)) for it in shards] == [
        (2, 2),
        (2, 2),
        (2, 1),
        (2, 0),
    ]
    assert torch.equal(weight.grad.cpu(), -2 * grid(5))


@four
def test_views_can_be_marked():
    x = grid().to("xla") + 0
    xs.mark_sharding(x[:, :4], square(), ("x", "y"))
    xs.mark_sharding(x.T, square(), ("x", None))
    assert spec_of(x.T) == ("x", None)
    assert torch.equal(x.cpu(), grid())


@four
def test_load_local_shards():
    marked = xs.mark_sharding(grid().to("xla"), square(), ("y", None))
    shards = marked.local_shards
    assert [shard.replica_id for shard in shards] == [0, 0, 1, 1]
    for shard in shards:
        shard.data = -shard.data
    marked.load_local_shards_(shards[::-1])
    assert torch.equal((marked + 0).cpu(), -grid())
    with pytest.raises(ValueError, match="one shard for each of"):
        marked.load_local_shards_(shards[:3])


@four
def test_a_model_is_uploaded_only_as_shards():
    metrics.clear_all()
    weight = xs.mark_sharding(torch.ones(8, 8).to("xla"), xs.get_1d_mesh(), (0, None))
    assert metrics.metric_data("TransferToDeviceTime") is None
    assert podling.sharding_report(weight).bytes_per_device == dict.fromkeys(range(4), 64)
    assert metrics.metric_data("ExecuteTime") is None


@four
def test_bad_meshes_and_specs():
    x = grid().to("xla")
    for call, text in [
        (lambda: xs.Mesh(range(8), (2, 4)), r"\(2, 4\) must hold all 4 device"),
        (lambda: xs.Mesh([0, 0, 1, 2], (4,)), "each device id from 0 to 3 once"),
        (lambda: xs.Mesh(range(4), (2, 2), ("x", "x")), "2 different axis names"),
        (lambda: xs.HybridMesh(ici_mesh_shape=(3, 1)), "1 slice.s. of 4 device"),
        (lambda: xs.mark_sharding(x, square(), ("x",)), r"1 entries, .* has shape \[4, 6\]"),
        (lambda: xs.mark_sharding(x, square(), ("z", None)), "no axis 'z'. Its axes are .'x', 'y'"),
        (lambda: xs.mark_sharding(x, square(), (2, None)), "no axis 2"),
        (lambda: xs.mark_sharding(x, square(), ("x", "x")), "uses a mesh axis twice"),
        (lambda: xs.mark_sharding(x, square(), "xy"), "expected a tuple"),
        (lambda: xs.mark_sharding(grid(), square(), ("x", "y")), "got one on cpu"),
        (lambda: SpmdFullyShardedDataParallel(workload.model(), mesh=square()), "axes .'fsdp',"),
    ]:
        with pytest.raises((TypeError, ValueError), match=text):
            call()


@four
def test_hybrid_mesh_keeps_slices_together():
    mesh = xs.HybridMesh(ici_mesh_shape=(2, 1), dcn_mesh_shape=(1, 2), axis_names=("in", "out"))
    assert mesh.get_logical_mesh().tolist() == [[0, 2], [1, 3]]
    assert (dict(mesh.shape()), mesh.size()) == ({"in": 2, "out": 2}, 4)


@four
def test_the_report_reads_buffers_and_keeps_names_as_text():
    mesh = xs.Mesh(range(4), (2, 2), ('<i>"%0', "y"))
    tensors = {"<b>[red]": grid().to("xla"), "odd": grid(3).to("xla")}
    for tensor in tensors.values():
        xs.mark_sharding(tensor.mul_(1), mesh, (0, None))
    report = podling.sharding_report({**tensors, "large": torch.ones(512, 512, device="xla")})
    split, odd, large = report.tensors
    assert (split.spec, split.shard_shape) == (('<i>"%0', None), (2, 6))
    assert (split.holders, split.hosts) == (((0, 1), (2, 3)), (0,))
    assert (odd.spec, odd.shard_shape, odd.large_and_replicated) == (split.spec, (2, 6), False)
    assert large.large_and_replicated
    assert report.bytes_per_device == dict.fromkeys(range(4), 48 + 48 + 2**20)
    assert re.search(r"<b>\[red\] .* \[2, 6\] .* 48 B .* 0,1 \| 2,3", str(report)), str(report)
    assert "Every device holds all of 1 large tensor" in str(report)
    assert "<td>&lt;b&gt;[red]</td>" in report._repr_html_()
    assert "<i>" not in report._repr_html_()
    with contextlib.redirect_stdout(io.StringIO()) as drawing:
        visualize_tensor_sharding(xs.mark_sharding(grid().to("xla"), square(), ("y", "x")))
    assert re.search(r"CPU 0.*CPU 2.*\n.*\n.*CPU 1.*CPU 3", drawing.getvalue())


def train(sharding):
    mesh = vit_spmd.make_mesh(sharding)
    model = vit_spmd.shard(workload.model(), mesh, sharding)
    with no_fallback(), compiled_modules() as modules:
        losses = workload.train(
            model, workload.one_program_a_step(loader(mesh, workload.batches()))
        )
    workload.assert_cpu_losses([loss.item() for loss in losses])
    return model, modules[-1]


@four
def test_data_parallel():
    _, module = train("data")
    assert collectives_in(compile_with_jaxlib(module, 4)) == {"all-reduce"}


@four
def test_fsdp():
    model, _ = train("fsdp")
    assert spec_of(model.blocks[0].expand.weight) == ("fsdp", None)
    assert spec_of(model.blocks[0].contract.weight.grad) == (None, "fsdp")


@four
def test_a_captured_step_under_fsdp():
    mesh = xs.get_1d_mesh("fsdp")
    model = SpmdFullyShardedDataParallel(workload.model().to("xla"), mesh=mesh)
    data = workload.one_program_a_step(loader(mesh, workload.batches()))
    workload.assert_cpu_losses([loss.item() for loss in workload.train_captured(model, data)])
    assert "fsdp" in spec_of(model.module.head.weight)


@four
def test_tensor_parallel():
    model, _ = train("tensor")
    assert spec_of(model.blocks[0].query.weight) == ("model", "fsdp")


@four
def test_a_short_last_batch_and_sizes_that_do_not_divide():
    mesh = vit_spmd.make_mesh("fsdp")
    data = [*workload.batches()[:1], *workload.batches(3)[:1]]
    model = workload.model().to("xla")
    xs.mark_sharding(model.positions, mesh, (None, "fsdp", None))  # 5 tokens
    losses = workload.train(model, loader(mesh, data))
    workload.assert_cpu_losses([loss.item() for loss in losses], data)


@four
def test_input_sharding_by_key():
    batch = {"x": grid(), "labels": torch.ones(4), "nested": [grid()]}
    specs = {
        "x": xs.ShardingSpec(square(), ("x", "y")),
        "nested": xs.ShardingSpec(square(), (1, 0)),
    }
    (moved,) = MpDeviceLoader([batch], "xla", input_sharding=specs)
    report = podling.sharding_report(moved)
    assert [it.spec for it in report.tensors] == [("x", "y"), (None,), ("y", "x")]


@four
def test_auto_wrapping_and_checkpoints():
    policy = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={Block})
    mesh = xs.get_1d_mesh("fsdp")
    model = SpmdFullyShardedDataParallel(workload.model(), mesh=mesh, auto_wrap_policy=policy)
    assert isinstance(model.blocks[0], SpmdFullyShardedDataParallel)
    batch = workload.batches()[0]
    output = model(batch[0].to("xla"))
    assert spec_of(output) == ("fsdp", None)
    torch.testing.assert_close(output.cpu(), workload.model()(batch[0]))

    before = podling.sharding_report(model).tensors
    xm.save(model.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    model.load_state_dict({name: tensor + 1 for name, tensor in saved.items()})
    assert podling.sharding_report(model).tensors == before
    assert torch.equal(model.head.weight.cpu(), workload.model().head.weight + 1)


@four
def test_a_moving_slice_keeps_the_sharding_of_other_dimensions():
    expected = torch.zeros(4, 6, 5, 2)
    cache = xs.mark_sharding(expected.to("xla"), square(), ("x", "y", None, None))
    with compiled_modules() as modules:
        for t in range(1, 5):
            for x in (expected, cache):
                x[:, :, t] = x[:, :, t - 1] + 1
            torch_xla.sync()
    assert len(modules) == 2
    assert collectives_in(compile_with_jaxlib(modules[-1], 4)) == set()
    assert torch.equal(cache.cpu(), expected)


@four
def test_long_attention_keeps_batch_and_heads_sharded():
    def results(*inputs, dropout=0.0):
        inputs = [x.requires_grad_() for x in inputs]
        output = torch.nn.functional.scaled_dot_product_attention(
            *inputs, dropout_p=dropout, is_causal=not dropout, enable_gqa=True
        )
        return output.detach(), *torch.autograd.grad(output.sum(), inputs)

    def sharded(spec):
        return [xs.mark_sharding(x.detach().to("xla"), square(), spec) for x in operands]

    operands = [torch.randn(2, heads, 2048, 2, dtype=torch.float64) for heads in (4, 2, 2)]
    expected = results(*operands)
    with compiled_modules() as modules:
        actual = results(*sharded(("x", "y", None, None)))
        dropped = results(*sharded(("x", "y", None, None)), dropout=0.1)
        torch_xla.sync()
    assert "stablehlo.while" in modules[0]
    assert collectives_in(compile_with_jaxlib(modules[0], 4)) == set()
    assert {spec_of(x) for x in actual + dropped} == {("x", "y", None, None)}
    torch.testing.assert_close(actual, expected, check_device=False)
    by_sequence = results(*sharded(("x", None, "y", None)))
    torch.testing.assert_close(by_sequence, expected, check_device=False)


@eight
def test_fsdp_splits_parameters_and_adam_state():
    xr.use_spmd()
    mesh = vit_spmd.make_mesh("fsdp")
    model = vit_spmd.shard(workload.model(), mesh, "fsdp")
    whole = 3 * sum(param.nbytes for param in model.parameters())
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in loader(mesh, workload.batches()[:1]):
        workload.loss_of(model, batch).backward()
        optimizer.step()
    held = podling.sharding_report([model, optimizer]).bytes_per_device
    assert len(held) == 8
    assert whole / 8 <= max(held.values()) <= 1.1 / 8 * whole
    optimizer.load_state_dict(xm._maybe_convert_to_cpu(optimizer.state_dict()))
    assert podling.sharding_report([model, optimizer]).bytes_per_device == held


@eight
def test_data_parallel_with_dropout_divides_the_work():
    mesh, model = vit_spmd.make_mesh("data"), workload.model(dropout=0.1).to("xla")
    with compiled_modules() as modules:
        workload.train(model, loader(mesh, workload.batches(128)[:1]))
    split = compile_with_jaxlib(modules[-1], 8)
    assert collectives_in(split) == {"all-reduce"}
    whole = compile_with_jaxlib(re.sub(r'\{"a0"(, \?)?\}', "{}", modules[-1]), 8)
    assert collectives_in(whole) == set()
    assert split.cost_analysis()["flops"] <= 1.2 / 8 * whole.cost_analysis()["flops"]


@two_processes
def test_each_process_holds_its_own_shards_and_can_read_all():
    x = xs.mark_sharding(grid().to("xla"), square(), ("x", "y"))
    own_rows = grid().chunk(2)[xr.process_index()]
    assert torch.equal(torch.cat([shard.data for shard in x.local_shards], 1), own_rows)
    assert podling.sharding_report(doubled := x * 2).tensors[0].hosts == (0, 1)
    assert torch.equal(doubled.cpu(), grid() * 2)


@two_processes
def test_all_processes_see_an_offset_move():
    x, total = xs.mark_sharding(grid().to("xla"), square(), ("x", "y")), torch.zeros(6).to("xla")
    with compiled_modules() as modules:
        for row in range(4):
            total += x[row]
            torch_xla.sync()
    assert len(modules) == 2
    assert torch.equal(total.cpu(), grid().sum(0))
    assert len(set(xm.mesh_reduce("programs", tuple(_engine.fingerprints()), list))) == 1


@two_processes
def test_each_process_loads_its_part_of_the_batch():
    mesh = vit_spmd.make_mesh("fsdp")
    data = workload.batches()[:3]
    parts = [[part.chunk(2)[xr.process_index()] for part in batch] for batch in data]
    specs = {rank: xs.ShardingSpec(mesh, ("fsdp", *[None] * rank), True) for rank in (0, 3)}
    batches = MpDeviceLoader([{3: x, 0: y} for x, y in parts], "xla", input_sharding=specs)
    model = vit_spmd.shard(workload.model(), mesh, "fsdp")
    losses = workload.train(model, ((batch[3], batch[0]) for batch in batches))
    workload.assert_cpu_losses([loss.item() for loss in losses], data)
    assert len(set(xm.mesh_reduce("programs", tuple(_engine.fingerprints()), list))) == 1
