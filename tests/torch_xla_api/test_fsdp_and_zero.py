"""FSDP and ZeRO on four replicas, against PyTorch on the CPU with the whole batch."""

import copy
import functools
import gc
import io
import math
import tempfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from podling import _engine
from support.jobs import Job
from support.parity import compiles, no_fallback, no_host_read
from torch_xla.debug import metrics
from torch_xla.distributed import fsdp
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel as FSDP
from torch_xla.distributed.fsdp import wrap
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer as ZeRO
from torch_xla.utils.checkpoint import checkpoint

pytestmark = pytest.mark.long
replicas, threads = Job(__file__, "fork", devices=4), Job(__file__, "threads", devices=4)
assert_close = functools.partial(torch.testing.assert_close, rtol=0, atol=1e-4)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return self.linear(self.norm(x).tanh())


class Model(nn.Module):
    """With tied, frozen, unused and 0-d parameters, and sizes that four does not divide."""

    def __init__(self, width=10):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(7, width), nn.Linear(width, 7)
        self.head.weight = self.table.weight
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.blocks[0].norm.requires_grad_(False)
        self.scale, self.unused = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.ones(3))
        self.register_buffer("shift", torch.tensor(0.25))

    def forward(self, ids):
        x = self.table(ids) + self.shift
        for block in self.blocks:
            x = block(x).add_(x)  # writes to an output that is a view
        return self.head(x) * self.scale


def wrapping(*kinds):
    return functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls=kinds)


def batches(count=10):
    return torch.randint(7, (count, 2, 8, 3), generator=torch.Generator().manual_seed(1))


def own(tensor, dim=0):
    return tensor.chunk(4, dim)[xr.global_ordinal()].contiguous().to("xla")


def loss_of(model, batch):
    ids, labels = (own(it) for it in batch) if next(model.parameters()).is_xla else batch
    return F.cross_entropy(model(ids).flatten(0, 1).float(), labels.flatten())


def train(model, optimizer, data, step=None):
    """The mean losses of all replicas. From the fourth on, a step is one known program."""
    losses, counts = [], []
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    with no_fallback(), no_host_read():
        for batch in data:
            optimizer.zero_grad()
            losses.append(loss := loss_of(model, batch))
            loss.backward()
            step(optimizer) if step else optimizer.step()
            schedule.step()
            xm.wait_device_ops()
            counts.append((compiles(), (metrics.metric_data("ExecuteTime") or [0])[0]))
    if not loss.is_xla:
        return torch.stack(losses).detach()
    if len(data) > 4:
        assert counts[-1] == (counts[3][0], counts[3][1] + len(data) - 4), counts
    torch_xla.sync()
    return sum(everyone(torch.tensor([it.item() for it in losses]))) / 4


def everyone(value):
    return xm.mesh_reduce("everyone", value, list)


def whole(model):
    return fsdp.consolidate_sharded_state_dicts(
        everyone(model.state_dict()), model.get_shard_metadata()
    )


def reloaded(state):
    xm.save(state, file := io.BytesIO(), master_only=False)
    return torch.load(io.BytesIO(file.getvalue()))


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.02)


def clipping(model, max_norm=0.5):
    def step(optimizer):
        if isinstance(model, FSDP):
            model.clip_grad_norm_(max_norm)
            return xm.optimizer_step(optimizer)  # which must not average the shards
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        return optimizer.step()

    return step


def assert_gradients(model, plain, **tolerances):
    shards = {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
    found = fsdp.consolidate_sharded_state_dicts(everyone(shards), model.get_shard_metadata())
    expected = {name: it.grad for name, it in plain.named_parameters() if it.grad is not None}
    assert_close(dict(found), expected, **tolerances)


def bytes_used():
    gc.collect()
    torch_xla.sync(wait=True)
    return xm.get_memory_info()["bytes_used"]


def layers(count):
    return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(count))), count << 20


@replicas
def test_fsdp_holds_a_quarter_even_if_the_loss_is_read_first():
    before, (model, size) = bytes_used(), layers(8)
    model = FSDP(model, auto_wrap_policy=wrapping(nn.Linear))
    optimizer, x = adam(model), torch.ones(1, 512).to("xla")
    (loss := model(x).sum()).item()
    assert (bytes_used() - before) / size < 1.02 / 4
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    assert 1 / 4 <= (bytes_used() - before) / (3 * size) < 1.02 / 4


@replicas
def test_fsdp_trains_saves_and_resumes():
    def make():
        model = FSDP(Model(), auto_wrap_policy=wrapping(Block))
        return model, adam(model)

    plain, (model, optimizer), start = Model(), make(), len(_engine.fingerprints())
    expected = train(plain, adam(plain), batches(), clipping(plain))
    assert_close(train(model, optimizer, batches(), clipping(model)), expected)
    assert len({tuple(it) for it in everyone(_engine.fingerprints()[start:])}) == 1

    with tempfile.TemporaryDirectory() as folder:
        prefix = everyone(folder)[0] + "/ckpt"
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        saved["shard_metadata"] = model.get_shard_metadata()
        xm.save(saved, path := f"{prefix}-{model.rank}.pth", master_only=False)
        saved = torch.load(path)
        xm.rendezvous("saved")
        for _ in range(2):  # the second call finds the first's result too
            result = xm.do_on_ordinals(fsdp.consolidate_sharded_model_checkpoints, [prefix])
        state = torch.load(f"{prefix}_consolidated.pth")["model"]
        assert (result is None) == (model.rank > 0)
        with pytest.raises(AssertionError, match="rank 0 of 4, rank 1 of 4"):
            fsdp.consolidate_sharded_model_checkpoints(prefix, "-[01].pth")
        xm.rendezvous("read")
    assert_close(state, plain.state_dict())
    assert state["head.weight"].data_ptr() == state["table.weight"].data_ptr()

    expected = train(model, optimizer, batches(1), clipping(model))
    for weights in (saved["model"], state):
        resumed, optimizer = make()
        resumed.load_state_dict(weights)
        optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))
        assert torch.equal(train(resumed, optimizer, batches(1), clipping(resumed)), expected)


@threads
def test_fsdp_has_the_gradients_however_it_is_wrapped():
    def inside(module, **options):
        return FSDP(fsdp.checkpoint_module(module), **options)

    def outside(module, **options):
        return fsdp.checkpoint_module(FSDP(module, **options))

    def reentrant():
        for block in (model := Model()).blocks:
            block.forward = functools.partial(checkpoint, block.forward)
            block.register_forward_hook(lambda _, __, output: output.clone())
        return model

    group = {"sharding_groups": [[3, 2, 1, 0]], "sharding_world_size": 4}
    loss_of(plain := Model(), batches()[0]).backward()
    for model in (
        copy.deepcopy(
            FSDP(Model().to("xla"), flatten_parameters=True, disable_reshard_on_root=False)
        ),
        FSDP(
            Model(), auto_wrap_policy=wrapping(nn.Linear, nn.LayerNorm), shard_param_on_dim_0=True
        ),
        FSDP(Model(), auto_wrap_policy=wrapping(Block), auto_wrapper_callable=inside),
        FSDP(Model(), auto_wrap_policy=wrapping(Block), auto_wrapper_callable=outside),
        FSDP(reentrant()),
    ):
        with no_fallback():
            loss_of(model, batches()[0]).backward()
        assert_gradients(model, plain)
        assert model.table.weight._is_sharded  # which only a call hides
    model = FSDP(Model(), **group, sharding_rank=3 - xr.global_ordinal())
    loss_of(model, batches()[0]).backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), math.inf, math.inf)
    assert_close(model.clip_grad_norm_(math.inf, math.inf).cpu(), norm)


@threads
def test_fsdp_with_two_calls_a_kept_graph_and_a_second_derivative():
    def differentiate(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        loss = slope.square().mean() + (model(x) * model(x * 2)).mean()
        loss.backward(retain_graph=True)
        loss.backward()

    torch.manual_seed(0)
    plain, x = nn.Sequential(Block(5), nn.Tanh(), Block(5)), torch.randn(8, 5)
    model = FSDP(copy.deepcopy(plain), auto_wrap_policy=wrapping(Block))
    with model.no_sync():
        differentiate(model, own(x))
    differentiate(plain, x)
    assert_gradients(model, plain)


@replicas
def test_fsdp_accumulates_and_evaluates_with_a_program_for_each_batch():
    model = FSDP(Model(), auto_wrap_policy=wrapping(Block))
    for is_training in (True, False):
        torch_xla.sync(wait=True)
        runs, losses = metrics.metric_data("ExecuteTime")[0], []
        for batch in batches(6):
            with torch.set_grad_enabled(is_training):
                losses.append(loss_of(model, batch))
            if is_training:
                losses[-1].backward()
        torch_xla.sync(wait=True)
        assert metrics.metric_data("ExecuteTime")[0] - runs == 6, is_training


@threads
def test_fsdp_computes_in_bfloat16():
    model = FSDP(Model(), compute_dtype=torch.bfloat16, fp32_reduce_scatter=True)
    assert model(own(batches()[0, 0])).dtype == model.shift.dtype == torch.bfloat16
    for it in (model, plain := Model()):
        loss_of(it, batches()[0]).backward()
    assert_gradients(model, plain, atol=2**-5, rtol=2**-5)  # it keeps 8 bits
    assert_close(whole(model), plain.state_dict(), atol=0)


@threads
def test_fsdp_initializes_a_meta_module_one_wrapper_at_a_time():
    def fill(module):
        value = 2 if isinstance(module, Block) else 3
        for param in module.to_empty(device="cpu").parameters():
            param.data.fill_(value)

    def make(**options):
        with torch.device("meta"):
            model = nn.Sequential(Block(5), nn.Linear(5, 5))
        return whole(FSDP(model, auto_wrap_policy=wrapping(Block), **options))

    assert [it.unique().item() for it in make(param_init_fn=fill).values()] == [2] * 4 + [3] * 2
    assert make()["0.norm.weight"].tolist() == [1] * 5


def zero(model, **options):
    return ZeRO(model.parameters(), torch.optim.AdamW, lr=0.02, **options)


@replicas
def test_zero_trains_and_resumes():
    plain, model = Model(), Model().to("xla")
    optimizer, start = zero(model, max_norm=0.5), len(_engine.fingerprints())
    expected = train(plain, adam(plain), batches(), clipping(plain))
    assert_close(train(model, optimizer, batches()), expected)
    assert len({tuple(it) for it in everyone(_engine.fingerprints()[start:])}) == 1

    weights, state = reloaded((model.state_dict(), optimizer.state_dict()))
    assert_close(weights, plain.state_dict())
    expected = train(model, optimizer, batches(1))
    optimizer = zero(resumed := Model().to("xla"), max_norm=0.5)
    with pytest.raises(ValueError, match="a file of its own"):
        optimizer.load_state_dict(everyone(state)[xr.global_ordinal() - 1])
    optimizer.load_state_dict(state)
    resumed.load_state_dict(weights)  # after the optimizer has cut its shards
    assert torch.equal(train(resumed, optimizer, batches(1)), expected)


@replicas
def test_zero_holds_a_quarter_of_the_state():
    before, (model, size) = bytes_used(), layers(2)
    optimizer = zero(model.to("xla"))
    model(torch.ones(1, 512).to("xla")).sum().backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    # Beside the model, it holds shards of the two moments and of the parameters.
    assert 1 / 4 <= (bytes_used() - before - size) / (3 * size) < 1.02 / 4


@threads
def test_zero_keeps_master_weights_and_sums_gradients_in_float32():
    def make():
        weight = nn.Parameter(torch.ones(5, dtype=torch.bfloat16).to("xla"))
        options = dict.fromkeys(["use_grad_acc_hook", "save_master_weights", "lazy_init"], True)
        return weight, ZeRO([weight], torch.optim.SGD, grad_clipping=False, lr=2**-10, **options)

    weight, optimizer = make()
    with pytest.raises(AssertionError, match="init_zero"):
        optimizer.step()
    optimizer.sharding_groups = [[0, 2], [1, 3]]
    optimizer.init_zero()
    for factor in (1, 2**-9):
        (weight * factor).sum().backward()
    optimizer.step()
    state = reloaded(optimizer.state_dict())
    assert weight.tolist() == [1] * 5
    assert state["sharded_master_weights"][0][:2].tolist() == [1 - 2**-10 - 2**-19] * 2

    weight, optimizer = make()
    optimizer.sharding_groups = [[0, 2], [1, 3]]
    optimizer.load_state_dict(state)
    optimizer.add_param_group({"params": (added := nn.Parameter(torch.zeros(3).to("xla")))})
    (weight.sum() + added.sum()).backward()
    optimizer.step()
    assert (weight.tolist(), added.tolist()) == ([1 - 2**-8] * 5, [-(2**-10)] * 3)


@threads
def test_bucketized_collectives():
    rank, x = xr.global_ordinal(), torch.arange(4.0 * 3 * 8).view(4, 3, 8)
    stacks = [x, x[:, :1].int(), -x]
    inputs, outputs = [own(it)[0] for it in stacks], [own(it)[0, :, :2].clone() for it in stacks]
    gathered = xm.all_gather_bucketized(inputs, 1)
    xm.reduce_scatter_bucketized("max", inputs, 1, 1, 4, output=outputs, bucket_cap_mb=1e-4)
    xm.all_reduce_bucketized_gradients(inputs[::2], 0.25, None, True, 1)
    torch_xla.sync()
    expected = [torch.cat([*it], 1) for it in stacks]
    expected += [it.amax(0).chunk(4, 1)[rank] for it in stacks] + [x.mean(0), -x.mean(0)]
    assert_close([it.cpu() for it in (*gathered, *outputs, *inputs[::2])], expected, atol=0)
    with pytest.raises(TypeError, match="list of tensors"):
        xm.all_gather_bucketized(inputs[0])
    with pytest.raises(ValueError, match="do not divide"):
        xm.reduce_scatter_bucketized("sum", inputs, 1, 0, 4)


@threads
def test_sync_batch_norm_and_distributed_mm():
    torch.manual_seed(0)
    x, seed = torch.randn(8, 3, 4, requires_grad=True), torch.randn(8, 3, 4)
    w, columns = torch.randn(3, 8), torch.randn(8, 8)
    layer, plain = xf.SyncBatchNorm(3).to("xla"), nn.BatchNorm1d(3)
    with no_fallback():
        (y := layer(part := own(x.detach()).requires_grad_())).backward(own(seed))
        product = xf.distributed_mm(own(w, 1), own(columns, 1), split=2)
    (expected := plain(x)).backward(seed)
    plain.running_var = 0.9 + 0.1 * x.detach().var((0, 2), correction=0)
    found = everyone([y, part.grad, layer.eval()(part), product.T])
    expected = [expected, x.grad, plain.eval()(x), (w @ columns).T]
    assert_close([torch.cat(it) for it in zip(*found, strict=True)], expected)
