"""torch.nn where OpInfo's samples do not go: ties, edges, layouts, state and bad labels."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
from support.parity import assert_parity, no_fallback


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def variable(*shape, **options):
    return torch.randn(shape, **options).requires_grad_()


def all_of(*functions):
    """One function, and so one program, for several."""
    return lambda *inputs: [function(*inputs) for function in functions]


@pytest.mark.parametrize("label", [3, -1, 2**32])
@pytest.mark.parametrize(
    ("loss", "shape", "error", "op"),
    [
        (F.cross_entropy, (2, 3), IndexError, "nll_loss"),
        (nn.CrossEntropyLoss(label_smoothing=0.1), (2, 3), IndexError, "nll_loss"),
        (nn.NLLLoss(reduction="none"), (2, 3), IndexError, "nll_loss"),
        (F.cross_entropy, (2, 3, 1, 1), IndexError, "nll_loss2d"),
        (F.multi_margin_loss, (2, 3), RuntimeError, "multi_margin_loss"),
    ],
)
def test_a_label_out_of_range_raises_by_the_next_read(loss, shape, error, op, label):
    scores = torch.randn(shape)
    labels = torch.tensor([0, label]).view(2, *shape[2:])
    with pytest.raises(error):
        loss(scores, labels)
    with no_fallback(), pytest.raises(error, match=op):
        loss(scores.to("xla"), labels.to("xla")).cpu()
    assert_parity(loss, scores, labels.clamp(0, 2))


def test_a_bad_label_is_noticed_though_the_loss_is_never_read():
    model = nn.Linear(4, 3).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs, labels = torch.randn(2, 4).to("xla"), torch.tensor([1, 7]).to("xla")

    def train_and_read():
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        torch_xla.sync()
        model.bias.cpu()

    with pytest.raises(IndexError, match=r"nll_loss.*out of bounds for 3 classes"):
        train_and_read()


def test_a_probability_out_of_range_raises_by_the_next_read():
    probabilities = torch.tensor([0.5, 1.5]).to("xla")
    with pytest.raises(RuntimeError, match=r"binary_cross_entropy.*between 0 and 1"):
        F.binary_cross_entropy(probabilities, torch.ones(2).to("xla")).item()


@pytest.mark.parametrize("labels", [[0, -100, 2], [-100, -100, -100]])
def test_ignored_labels_and_impossible_classes(labels):
    scores = torch.randn(3, 4).index_fill(1, torch.tensor(3), -math.inf).requires_grad_()
    losses = all_of(
        lambda x, y, weight: F.cross_entropy(x, y),
        lambda x, y, weight: F.cross_entropy(x, y, weight, reduction="sum"),
    )
    assert_parity(losses, scores, torch.tensor(labels), torch.rand(4))


@pytest.mark.parametrize(
    "activation",
    [
        *(F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.gelu, F.silu, F.mish, F.softplus),
        *(F.hardtanh, F.hardsigmoid, F.hardswish, F.hardshrink, F.softshrink, F.logsigmoid),
    ],
    ids=lambda function: function.__name__,
)
def test_activations_at_their_corners_and_far_out(activation):
    points = torch.tensor([0, 0.5, 1, 3, 6, 20, 100, 1e4])
    assert_parity(activation, torch.cat([points, -points]).requires_grad_())


@pytest.mark.parametrize("other", [1, -math.inf, math.nan])
def test_max_pooling_breaks_ties_as_the_cpu_does(other):
    x = torch.where(torch.rand(2, 2, 7, 7) < 0.7, other, 0.0).requires_grad_()
    pools = all_of(
        nn.MaxPool2d(2, ceil_mode=True, return_indices=True),
        nn.MaxPool2d(3, stride=2, padding=1, return_indices=True),
        nn.MaxPool2d(2, stride=1, dilation=2),
        nn.MaxPool2d((2, 7), stride=(3, 1), padding=(0, 3)),
        nn.MaxPool2d(7, stride=1, padding=3),
        nn.AdaptiveMaxPool2d(3, return_indices=True),
    )
    assert_parity(pools, x)


def test_channels_last_is_kept():
    def strides(x, weight):
        results = [
            F.conv2d(x, weight),
            F.conv_transpose2d(x, weight),
            F.batch_norm(x, None, None, training=True),
            F.max_pool2d(x, 2),
            F.avg_pool2d(x, 2),
            F.adaptive_avg_pool2d(x, 2),
            F.interpolate(x, scale_factor=2, mode="bilinear"),
            F.pad(x, (1, 1, 1, 1), mode="reflect"),
            F.pad(x, (1, 1, 1, 1), mode="replicate"),
            F.pixel_shuffle(x, 2),
        ]
        gradients = [torch.autograd.grad(y, x, torch.ones_like(y))[0] for y in results]
        return [tensor.stride() for tensor in results + gradients]

    x = torch.randn(2, 8, 6, 6).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert_parity(strides, x, torch.randn(8, 8, 3, 3))


def assert_module_parity(module, *inputs):
    """Two calls in training and one in evaluation: their results, gradients and buffers."""

    def run(parameters, *arguments):
        twin = copy.deepcopy(module).to(arguments[0].device)
        results = [
            torch.func.functional_call(twin.train(training), parameters, arguments)
            for training in (True, True, False)
        ]
        return results, list(twin.buffers())

    assert_parity(run, dict(module.named_parameters()), *inputs)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.BatchNorm1d(3, momentum=0.3),
        lambda: nn.BatchNorm1d(3, momentum=None, affine=False),
        lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
        lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 2, 2)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)),
        lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True),
    ],
    ids=["batch", "cumulative", "instance", "weight", "spectral", "transformer"],
)
def test_modules_in_training_and_then_evaluation(build):
    assert_module_parity(build(), variable(2, 3, 4))


def test_norms_survive_a_large_mean():
    x = 1000 + torch.randn(4, 4, 16)
    norms = all_of(
        lambda x: F.layer_norm(x, [16]),
        lambda x: F.group_norm(x, 2),
        lambda x: F.batch_norm(x, None, None, training=True),
    )
    with no_fallback():
        actual = [y.cpu().double() for y in norms(x.to("xla"))]
    # Float32 holds a mean of 1000 to 6e-5. Summing the squares first would be off by 0.1.
    torch.testing.assert_close(actual, norms(x.double()), rtol=0, atol=5e-4)


def test_bfloat16_inputs_with_float32_statistics():
    def normalize(x, weight, mean, variance):
        return F.batch_norm(x, mean, variance, weight, training=True), F.layer_norm(x, [3], weight)

    x = torch.randn(8, 3).bfloat16()
    assert_parity(normalize, x, torch.randn(3), torch.zeros(3), torch.ones(3))


def test_a_gradient_penalty_differentiates_the_layers_twice():
    def slope(x, kernel):
        y = F.leaky_relu(F.batch_norm(F.conv2d(x, kernel, groups=2), None, None, training=True))
        y = F.interpolate(F.max_pool2d(y, 2), scale_factor=2, mode="bilinear")
        y = F.conv_transpose2d(F.avg_pool2d(y, 2), kernel, stride=2, groups=2)
        loss = F.gelu(F.layer_norm(y, y.shape[2:])).log_softmax(1).sum()
        return torch.autograd.grad(loss, x, create_graph=True)

    double = {"dtype": torch.float64}
    assert_parity(slope, variable(2, 4, 6, 6, **double), variable(4, 2, 3, 3, **double))


def test_an_empty_batch():
    layers = all_of(
        lambda x, kernel: F.conv2d(x, kernel),
        lambda x, kernel: F.max_pool2d(x, 2),
        lambda x, kernel: F.adaptive_avg_pool2d(x, 2),
        lambda x, kernel: F.layer_norm(x, [3], kernel[0, 0, 0]),
        lambda x, kernel: F.group_norm(x, 1),
        lambda x, kernel: F.cross_entropy(x, x.new_zeros(0, 3, 3, dtype=torch.int64)),
    )
    assert_parity(layers, variable(0, 2, 3, 3), variable(2, 2, 3, 3))


def test_a_bfloat16_product_with_a_batch_of_one():
    def integers(*shape):
        return torch.randint(-2, 3, shape).bfloat16()  # so that every sum is exact

    assert_parity(lambda a, b: a.mT.bmm(b), integers(1, 48, 40), integers(1, 48, 64))
