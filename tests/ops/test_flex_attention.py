import math

import pytest
import torch
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

import torch_xla
from support.parity import assert_parity, compiles, no_fallback, no_host_read, run_python

pytestmark = [
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
    pytest.mark.filterwarnings("ignore:return_lse is deprecated"),
]
LENGTH = 20
QUERY, KEY = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
DOCUMENTS = torch.tensor([[0] * 7 + [1] * 13, [0] * 17 + [1] * 3])


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def long(value):
    return pytest.param(value, marks=pytest.mark.long)


def operands(key_heads=4):
    torch.manual_seed(0)
    return [torch.randn(2, it, LENGTH, 8, requires_grad=True) for it in (4, key_heads, key_heads)]


def reference(q, k, v, change=lambda scores: scores, visible=None):
    """The output and the logsumexp. PyTorch's own has no backward pass on the CPU."""
    k, v = (it.repeat_interleave(q.shape[1] // it.shape[1], 1) for it in (k, v))
    scores = change(q @ k.mT / math.sqrt(q.shape[-1]))
    scores = scores if visible is None else scores.masked_fill(~visible, -math.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def with_everything(q, k, v, slopes, table, documents):
    def score_mod(score, b, h, i, j):
        return (
            5 * torch.tanh(score / 5) + slopes[h] * (j - i) + table[h, (i - j).abs()] * table[0, b]
        )

    def mask_mod(b, h, i, j):
        return (i >= j) & (documents[b, i] == documents[b][j])

    mask = create_block_mask(mask_mod, 2, None, LENGTH, LENGTH, device=q.device, BLOCK_SIZE=8)
    return flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_lse=True)


def everything_by_hand(q, k, v, slopes, table, documents):
    def change(scores):
        learned = table[:, (QUERY - KEY).abs()] * table[0, :2, None, None, None]
        return 5 * torch.tanh(scores / 5) + slopes[:, None, None] * (KEY - QUERY) + learned

    same = documents[:, None, :, None] == documents[:, None, None, :]
    return reference(q, k, v, change, (QUERY >= KEY) & same)


def captured():
    return torch.rand(4, requires_grad=True), torch.randn(4, LENGTH, requires_grad=True), DOCUMENTS


@pytest.mark.parametrize("backend", [None, "inductor", long("openxla")])
def test_outputs_and_gradients(backend):
    attend = torch.compile(with_everything, backend=backend) if backend else with_everything
    assert_parity(
        lambda *inputs: (attend if inputs[0].is_xla else everything_by_hand)(*inputs),
        *operands(key_heads=2),
        *captured(),
        atol=2e-5,  # a table's gradient sums hundreds of terms
        rtol=1e-5,
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_agrees_with_pytorchs_own_on_the_cpu(mode):
    def attend(q, k, v):
        # The first rows see no key, and the keys are fewer than the queries.
        mask = create_block_mask(lambda b, h, i, j: i > j + 2, None, None, LENGTH, 9, q.device)
        q = q.transpose(1, 2).contiguous().transpose(1, 2)
        wanted = AuxRequest(lse=True)
        out, aux = flex_attention(q, k[:, :, :9], v[:, :, :9, :4], None, mask, 2, return_aux=wanted)
        return out.transpose(1, 2).view(2, LENGTH, -1), aux.lse

    inputs = [it.detach() for it in operands()]
    with mode():
        assert_parity(attend, *inputs)


def test_a_row_that_sees_nothing_has_no_gradient():
    q, k, v = (it.detach().to("xla").requires_grad_() for it in operands())
    mask = create_block_mask(lambda b, h, i, j: i > j, None, None, LENGTH, LENGTH, "xla")
    out, lse = flex_attention(q, k, v, block_mask=mask, return_lse=True)
    (out.sum() + lse.exp().sum()).backward()
    assert all(it.grad.cpu().isfinite().all() for it in (q, k, v))
    assert q.grad.cpu().abs().amax((0, 1, 3)).ne(0).tolist() == [False] + [True] * (LENGTH - 1)


def test_blocks_that_a_mask_does_not_list_are_hidden():
    def attend(q, k, v):
        if not q.is_xla:
            return reference(q, k, v, visible=QUERY // 10 == KEY // 10)[0]
        counts = torch.tensor([[[1, 1]]], dtype=torch.int32, device="xla")
        indices = torch.tensor([[[[0, 1], [1, 0]]]], dtype=torch.int32, device="xla")
        mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=10)
        return flex_attention(q, k, v, block_mask=mask)

    assert_parity(attend, *operands())


@pytest.mark.parametrize("backend", [None, "openxla"])
def test_autocast_narrows_the_operands_and_not_the_scores(backend):
    attend = torch.compile(flex_attention, backend=backend) if backend else flex_attention
    inputs = [it.detach() for it in operands()]
    with torch.autocast("xla"):
        out, aux = attend(*(it.to("xla") for it in inputs), return_aux=AuxRequest(True, True))
    q, k, v = (it.bfloat16().float() for it in inputs)
    expected, expected_lse = reference(q, k, v)
    assert out.dtype == torch.bfloat16
    torch.testing.assert_close(aux.lse.cpu(), expected_lse)
    torch.testing.assert_close(aux.max_scores.cpu(), (q @ k.mT).amax(-1) / math.sqrt(8))
    assert (out.cpu() - expected).norm() < 2**-8 * expected.norm()


@pytest.mark.parametrize("backend", [None, long("inductor"), long("openxla")])
def test_a_steady_loop_neither_compiles_nor_reads(backend):
    attend = torch.compile(with_everything, backend=backend) if backend else with_everything
    weights = [it.detach().to("xla").requires_grad_() for it in (*operands(2), *captured()[:2])]
    optimizer = torch.optim.SGD(weights, 0.1)
    counts = []
    with no_fallback(), no_host_read():
        for step in range(5):
            out, lse = attend(*weights, (3 * step < KEY).expand(2, -1).long().to("xla"))
            (out.square().mean() + lse.mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync(wait=True)
            counts.append((compiles(), torch._dynamo.utils.counters["stats"]["unique_graphs"]))
    assert counts[1:] == [counts[1]] * 4


def test_other_devices_are_still_refused():
    with pytest.raises(ValueError, match="only supported on"):
        flex_attention(*[torch.empty(1, 1, 4, 8, device="meta")] * 3)


@pytest.mark.long
def test_it_may_be_imported_first():
    run = run_python("""
        import torch
        from torch.nn.attention.flex_attention import flex_attention
        import torch_xla
        print(flex_attention(*[torch.ones(1, 1, 4, 8).to("xla")] * 3).sum().item())
    """)
    assert run.stdout == "32.0\n", run.stderr


@pytest.mark.long
def test_a_padded_transformers_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    def loss_and_gradient(device, attention):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
        config = LlamaConfig(vocab_size=50, num_attention_heads=2, num_key_value_heads=1, **sizes)
        model = LlamaForCausalLM(config).to(device)
        model.set_attn_implementation(attention)
        tokens, mask = torch.randint(50, (2, LENGTH)).to(device), (1 - DOCUMENTS).to(device)
        loss = model(tokens, mask, labels=tokens.masked_fill(mask == 0, -100)).loss
        loss.backward()
        return loss.cpu(), model.model.layers[0].self_attn.k_proj.weight.grad.cpu()

    with no_fallback():
        found = loss_and_gradient("xla", "flex_attention")
    torch.testing.assert_close(found, loss_and_gradient("cpu", "eager"))
