"""What the passes make of whole steps, on a stand-in for four GPUs."""

import copy
import re

import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from support.jobs import Job
from support.kernel_checks import kernel_taken, randn
from support.parity import assert_parity, compiled_modules, compiles, no_fallback, no_host_read
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

one = Job(__file__, "spmd", 1)
four = Job(__file__, "spmd", 4)
WORDS, WIDTH = 1000, 16


def gpu():
    from support import stand_in_gpu

    client = stand_in_gpu.start()
    xr.use_spmd()
    return client


def head(batch, length):
    torch.manual_seed(0)
    labels = torch.randint(WORDS, (batch, length))
    labels[0, :5] = -100
    return randn(batch, length, WIDTH), randn(WORDS, WIDTH), randn(WORDS), labels


def cross_entropy(x, weight, bias, labels, change=lambda logits: logits, **options):
    logits = change(F.linear(x, weight, bias))
    return F.cross_entropy(logits.view(-1, WORDS), labels.view(-1), **options)


def largest_logits(module):
    """The most rows that are stored. A one-hot that is only summed is fused away."""
    stored = re.findall(r".*(?:dot_general|dynamic_slice|exponential|func\.func).*", module)
    sizes = re.findall(rf"tensor<((?:\d+x)+){WORDS}x\w+>", "".join(stored))
    return max(torch.Size(map(int, it.split("x")[:-1])).numel() for it in sizes)


@one
def test_a_large_loss_is_computed_in_chunks():
    gpu()
    for shape, options in (
        ((2, 128), {}),
        ((1, 251), {"reduction": "sum"}),
        ((256, 1), {"reduction": "none", "label_smoothing": 0.1}),
        ((2, 128), {"change": lambda logits: 30 * torch.tanh(logits / 30)}),
        ((2, 128), {"ignore_index": 7}),
    ):
        *x, labels = head(*shape)
        labels[labels < 0] = options.get("ignore_index", -100)
        with compiled_modules() as modules:
            assert_parity(
                lambda *x, o=options: cross_entropy(*x, **o), *x, labels, rtol=1e-4, atol=1e-4
            )
        assert largest_logits(modules[0]) <= 64, options
        assert modules[0].count("stablehlo.while") == 1


@one
def test_logits_stay_whole_where_chunks_cannot_serve():
    gpu()
    for function, shape in (
        (cross_entropy, (2, 16)),  # small
        (lambda *x: cross_entropy(*x) ** 2, (2, 128)),  # the backward pass needs the loss
        (lambda *x: cross_entropy(*x, change=lambda it: it - it.mean(1, True)), (2, 128)),
    ):
        with compiled_modules() as modules:
            assert_parity(function, *head(*shape), rtol=1e-4, atol=1e-4)
        assert "stablehlo.while" not in modules[0]


@four
def test_each_device_chunks_its_own_rows():
    gpu()
    mesh = xs.Mesh(range(4), (2, 2), ("x", "y"))

    def split(x, weight, bias, labels):
        if x.is_xla:
            xs.mark_sharding(x, mesh, ("x", "y", None))
            xs.mark_sharding(weight, mesh, ("x", None))
        return cross_entropy(x, weight, bias, labels)

    with compiled_modules() as modules:
        assert_parity(split, *head(4, 256), rtol=1e-4, atol=1e-4)
    assert largest_logits(modules[0]) <= 64


def llama(name="Llama", **options):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": WORDS}
    torch.manual_seed(0)
    config = getattr(transformers, f"{name}Config")(**sizes | options, use_cache=False)
    return getattr(transformers, f"{name}ForCausalLM")(config)


@one
def test_logits_that_a_loop_holds_are_computed_only_if_it_reads_them():
    gpu()
    tokens, found = torch.randint(WORDS, (2, 128)), {}
    for device in ("cpu", "xla"):
        model = llama().to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with compiled_modules() as modules:
            for step in range(4):
                before = compiles()
                outputs = model(tokens.to(device), labels=tokens.to(device))
                outputs.loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                outputs.loss.item()
                torch_xla.sync()
                assert step < 2 or compiles() == before
        found[device] = outputs.loss.cpu(), outputs.logits.cpu(), model.lm_head.weight.cpu()
    assert all(largest_logits(module) <= 64 for module in modules)
    torch.testing.assert_close(found["xla"], found["cpu"], rtol=1e-4, atol=1e-4)


def assert_trains_like_the_cpu(model, shard=lambda model: model, mark=None, **batch):
    """One step under autocast, against float32. Returns its program."""
    moved = copy.deepcopy(model).to("xla")
    wrapped, given = shard(moved), {name: it.to("xla") for name, it in batch.items()}
    for it in given.values() if mark else ():
        mark(it)
    with compiled_modules() as modules, no_fallback(), no_host_read():
        with torch.autocast("xla", torch.bfloat16):
            loss = wrapped(**given).loss
        loss.backward()
        torch_xla.sync(wait=True)
    (expected := model(**batch).loss).backward()
    torch.testing.assert_close(loss.cpu(), expected, rtol=1e-3, atol=0)
    for ours, theirs in zip(moved.parameters(), model.parameters(), strict=True):
        assert (ours.grad.cpu() - theirs.grad).norm() <= 0.03 * theirs.grad.norm()
    (module,) = modules
    return module


@one
def test_transformers_batches_take_the_kernel_with_no_read():
    gpu()
    tokens = torch.randint(WORDS, (2, 32), generator=torch.Generator().manual_seed(0))
    padding = torch.ones_like(tokens)
    padding[0, 20:] = padding[1, :6] = 0
    packed = torch.cat([torch.arange(12), torch.arange(20)]).expand(2, -1)
    for model, batch, has_bias, window in (
        (llama(), {}, False, 0),
        (llama(), {"attention_mask": padding}, True, 0),
        (llama(), {"position_ids": packed}, True, 0),
        (llama("Mistral", sliding_window=8), {}, False, 8),
        (llama("Mistral", sliding_window=8), {"position_ids": packed}, True, 8),
    ):
        with kernel_taken("cudnn_attention"):
            module = assert_trains_like_the_cpu(model, input_ids=tokens, labels=tokens, **batch)
        assert ("ScaleBias" in module) == has_bias
        assert "CAUSAL" in module
        assert rf"sliding_window_length\22: {window}," in module
        assert "tensor<2x32x2x8xbf16>" in module, "the keys were repeated"


@one
def test_experts_multiply_in_bfloat16_with_no_read():
    gpu()
    tokens = torch.randint(WORDS, (2, 32), generator=torch.Generator().manual_seed(0))
    # Each token takes both, so that rounding cannot change the routing.
    model = llama("Mixtral", num_local_experts=2, experts_implementation="grouped_mm")
    module = assert_trains_like_the_cpu(model, input_ids=tokens, labels=tokens)
    products = [line for line in module.splitlines() if "dot_general" in line and "x64x" in line]
    assert products
    assert all("xbf16>, tensor" in line for line in products)


def collectives(hlo, kind):
    """The element type and shape of each array that a collective of this kind gives."""
    results = re.findall(rf"= (.*?) {kind}\(", hlo)
    return [it for result in results for it in re.findall(r"\w+\[[\d,]*\]", result)]


@four
def test_fsdp_gathers_each_weight_once_and_no_table():
    client, mesh = gpu(), xs.get_1d_mesh("fsdp")
    tokens = torch.randint(WORDS, (4, 16), generator=torch.Generator().manual_seed(0))

    def by_rows(model):
        xs.mark_sharding(model.model.embed_tokens.weight, mesh, ("fsdp", None))
        return SpmdFullyShardedDataParallel(model, mesh=mesh)

    for shard in (by_rows, lambda model: SpmdFullyShardedDataParallel(model, mesh=mesh)):
        module = assert_trains_like_the_cpu(
            llama(),
            shard,
            lambda it: xs.mark_sharding(it, mesh, ("fsdp", None)),
            input_ids=tokens,
            labels=tokens,
        )
        gathered = collectives(client.last_hlo, "all-gather")
        assert len([it for it in gathered if str(WORDS) in it]) == 1, gathered  # the head
        assert len([it for it in gathered if re.search(r"\[(64,32|32,64)\]", it)]) == 3, gathered
        assert not [it for it in gathered if re.search(r"\[4,16,\d\d", it)], "activations moved"
        # The CPU widens what it sends, so the gradients' dtype is read from the program.
        products = [line for line in module.splitlines() if "dot_general" in line]
        assert all(line.endswith("bf16>)") for line in products if "bf16>, tensor" in line)


@four
def test_weights_are_gathered_again_when_the_device_has_no_room():
    gpu()
    mesh = xs.get_1d_mesh("fsdp")

    def is_kept(layers):
        model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(layers)))
        model = SpmdFullyShardedDataParallel(model, mesh=mesh)
        x = xs.mark_sharding(torch.randn(8, 512).to("xla"), mesh, ("fsdp", None))
        with compiled_modules() as modules:
            model(x).square().sum().backward()
            torch_xla.sync(wait=True)
        return bool(re.search(r"constraint.*\[\{\}, \{\}\]>\} : \(tensor<512x512x", modules[0]))

    assert is_kept(3)
    assert not is_kept(12)


@four
def test_a_weight_that_is_far_larger_than_the_rows_stays_where_it_is():
    client = gpu()
    torch.manual_seed(0)
    x, weight, labels = randn(4, 6, 2048), randn(16384, 2048) / 45, torch.randint(16384, (24,))
    for shape, rows, split in (
        ((4, 1), ("x", None, None), ("x", None)),
        ((2, 2), (("x", "y"), None, None), (("x", "y"), None)),
        ((2, 2), ("x", None, None), ("x", "y")),
    ):
        mesh, found = xs.Mesh(range(4), shape, ("x", "y")), {}
        for device in ("cpu", "xla"):
            a, w = (it.detach().to(device, copy=True).requires_grad_() for it in (x, weight))
            if a.is_xla:
                xs.mark_sharding(a, mesh, rows)
                xs.mark_sharding(w, mesh, split)
            loss = F.cross_entropy(F.linear(a, w).flatten(0, 1), labels.to(device))
            loss.log().backward()  # which keeps the logits out of chunks
            torch.optim.SGD([w], 10).step()
            torch_xla.sync(wait=True)
            found[device] = a.grad.cpu(), w.detach().cpu()
        torch.testing.assert_close(found["xla"], found["cpu"])
        for kind in ("all-gather", "all-reduce", "reduce-scatter"):
            for it in collectives(client.last_hlo, kind):
                assert torch.Size(map(int, re.findall(r"[\[,](\d+)", it))).numel() < 1 << 20, it


@four
def test_a_split_sequence_stays_split_through_linear_layers():
    client, mesh = gpu(), xs.Mesh(range(4), (2, 2), ("x", "y"))

    def layers(x, up, down):
        if x.is_xla:
            xs.mark_sharding(x, mesh, ("x", "y", None))
        return x + F.linear(F.linear(x, up).relu(), down)

    assert_parity(layers, randn(4, 8, 6), randn(10, 6), randn(6, 10), rtol=1e-5, atol=1e-4)
    for kind in ("all-gather", "all-to-all", "collective-permute"):
        assert not collectives(client.last_hlo, kind)


@one
def test_batch_norm_in_one_pass_does_not_cancel():
    gpu()
    torch.manual_seed(0)
    x = (torch.randn(8, 3, 16, 16) + 1000).half()
    layer = nn.BatchNorm2d(3, momentum=1).to("xla")
    layer(x.to("xla"))
    torch.testing.assert_close(layer.running_var.cpu(), x.float().var((0, 2, 3)))
