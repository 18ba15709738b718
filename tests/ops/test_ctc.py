"""CTC loss on the device, whatever the lengths."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from support.parity import assert_parity, compiles, no_fallback, no_host_read

FRAMES, CLASSES = 9, 5


def scores(batch):
    return torch.randn(FRAMES, batch, CLASSES, dtype=torch.float64).requires_grad_()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("is_concatenated", [False, True])
def test_random_lengths_with_repeats_no_labels_and_no_path(seed, is_concatenated):
    torch.manual_seed(seed)
    blank, labels = seed % 2 * 4, torch.randint(1, 3, (6, 12))
    frames = torch.tensor([FRAMES, 1, 0, *torch.randint(1, FRAMES, (3,))])
    counts = torch.tensor([4, seed % 3, seed % 2, 0, 11, 3])
    if is_concatenated:
        labels = torch.cat([row[:count] for row, count in zip(labels, counts, strict=True)])

    def loss(x, *rest):
        return F.ctc_loss(x.log_softmax(2), *rest, blank, "none", zero_infinity=seed < 4)

    assert_parity(loss, scores(6), labels, frames, counts)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_lengths_as_lists_and_a_single_sample(reduction):
    torch.manual_seed(0)

    def losses(x, labels):
        x, options = x.log_softmax(2), {"reduction": reduction}
        lengths = torch.tensor(7), torch.tensor(2)
        one = F.ctc_loss(x[:, 0], labels[0, :2].int(), *lengths, **options)
        return one, F.ctc_loss(x, labels, (9, 6), (3, 0), **options)

    assert_parity(losses, scores(2), torch.randint(1, CLASSES, (2, 3)))


def test_other_lengths_neither_read_nor_compile():
    x, labels = torch.randn(11, 2, CLASSES).to("xla").requires_grad_(), torch.ones(2, 4).long()

    def step(frames, count):
        with no_fallback(), no_host_read():
            F.ctc_loss(x.log_softmax(2), labels.to("xla"), (11, frames), (count, 1)).backward()
        x.grad.cpu()
        x.grad = None

    torch_xla.sync(wait=True)
    step(5, 2)
    before = compiles()
    step(9, 4)
    assert compiles() == before


@pytest.mark.parametrize(
    ("frames", "count", "label", "expected"),
    [(10, 1, 1, "input_lengths"), (9, 3, 1, "target_lengths"), (9, 2, 5, "out of")],
)
def test_bad_lengths_and_labels_raise(frames, count, label, expected):
    x, labels = scores(1).detach().to("xla"), torch.tensor([[1, label]]).to("xla")
    with pytest.raises(RuntimeError, match=expected):
        F.ctc_loss(x, labels, (frames,), (count,)).item()
