"""A bad index raises by the next read, as the CPU's exception type, and names the op."""

import pytest
import torch
import torch.nn.functional as F

from support.parity import assert_parity, no_fallback

SIZE = 4


def column(i):
    return i[:, None].expand(-1, 3)


def assign(x, i):
    x[i] = x[0] * 2
    return x


# Each takes a [SIZE, 3] tensor and two indices into its rows. The key starts with the op's name.
CALLS = {
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "embedding_renorm": lambda x, i: torch.embedding_renorm_(x, i, 0.5, 2.0),
    "gather": lambda x, i: x.gather(0, column(i)),
    "index": lambda x, i: x[i],
    "index int32": lambda x, i: x.T[:, i.clamp(-9, 9).int()],
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_add alpha": lambda x, i: x.index_add(0, i, x[:2], alpha=2),
    "index_add middle": lambda x, i: x[None].index_add(1, i, x[None, :2]),
    "index_add vector": lambda x, i: x[:, 0].index_add(0, i, x[:2, 0]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 2.0),
    "index_put": assign,
    "index_put accumulate": lambda x, i: x.index_put((i,), x[:2], accumulate=True),
    "index_reduce": lambda x, i: x.index_reduce(0, i, x[:2], "amax"),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_select columns": lambda x, i: x.T.index_select(1, i),
    "index_select last": lambda x, i: x.T[None].index_select(2, i),
    "one_hot": lambda x, i: F.one_hot(i, SIZE),
    "put": lambda x, i: x[:, 0].put(i, x[:2, 1]),
    "scatter": lambda x, i: x.scatter(0, column(i), x),
    "scatter value": lambda x, i: x.scatter(0, column(i), 2.0),
    "scatter_add": lambda x, i: x.scatter_add(0, column(i), x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, column(i), x, "mean"),
    "take": lambda x, i: x[:, 0].take(i),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", CALLS)
def test_an_index_is_taken_or_refused_as_on_the_cpu(name):
    call = CALLS[name]
    x = torch.arange(SIZE * 3.0).view(SIZE, 3)
    refused = 0
    # 2**32 would pass for 0 if it were narrowed before the check.
    for value in (SIZE - 1, SIZE, -1, -SIZE, -SIZE - 1, 2**32):
        index = torch.tensor([1, value])
        try:
            call(x.clone(), index)
        except (IndexError, RuntimeError) as error:
            refused += 1
            with no_fallback(), pytest.raises(type(error), match=name.split()[0] + ".*bounds"):
                call(x.to("xla"), index.to("xla")).cpu()
        else:
            assert_parity(call, x, index)
    assert refused >= 3


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("index_put", lambda x: x.index_put((x > 0,), x[:2])),
        ("masked_scatter", lambda x: x.masked_scatter(x > 0, x[:2])),
        ("repeat_interleave", lambda x: x.repeat_interleave(x.long(), output_size=5)),
        ("embedding_bag", lambda x: F.embedding_bag(x.long(), x[:, None], x[1:].long())),
        ("embedding_bag", lambda x: F.embedding_bag(x.long(), x[:, None], x.long() * 2)),
        ("searchsorted", lambda x: torch.searchsorted(x, x, sorter=x.long() + 1)),
        ("bincount", lambda x: torch.bincount(x.long() - 1)),
        ("histc", lambda x: torch.histc(x.log())),
    ],
)
def test_values_that_the_cpu_refuses_raise_by_the_next_read(name, call):
    x = torch.arange(4.0)
    with pytest.raises(RuntimeError):
        call(x)
    with no_fallback(), pytest.raises(RuntimeError, match=name):
        call(x.to("xla")).cpu()


def test_a_negative_count_raises():
    # Not asked of the CPU: in torch 2.11 its kernel then writes outside its result.
    x = torch.arange(4.0).to("xla")
    with no_fallback(), pytest.raises(RuntimeError, match="repeat_interleave"):
        x.repeat_interleave(x.long() - 1, output_size=2).cpu()


def test_a_bad_token_id_fails_the_loss_even_if_its_row_is_masked_out():
    table = torch.nn.Embedding(10, 4).to("xla")
    rows = table(torch.tensor([1, 10]).to("xla"))
    with pytest.raises(IndexError, match="embedding"):
        rows[0].sum().item()
