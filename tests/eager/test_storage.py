"""An xla storage has an address that nothing may read, yet its methods work as on the CPU."""

import numpy as np
import pytest
import torch

import torch_xla
from support.parity import assert_parity, no_fallback


def as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def cloned(x):
    twin = x.untyped_storage().clone()
    x.add_(1)
    return as_bytes(twin)


def copied_from_the_host(x):
    x[1].untyped_storage().copy_(torch.arange(6.0).neg().untyped_storage())
    return x * 2


def filled(x):
    x.untyped_storage().fill_(1)
    x.untyped_storage()[3] = 64


def grown(x):
    x.untyped_storage().resize_(40)
    x.as_strided((4,), (1,), 6).fill_(9)
    return x.as_strided((10,), (1,))


def shrunk(x):
    storage = x.untyped_storage()
    storage.resize_(8)
    return x.as_strided_((2,), (1,)), as_bytes(storage)


def freed_and_refilled(x):
    values, row = x + 1, x[1]
    x.untyped_storage().resize_(0)
    assert row.untyped_storage().nbytes() == 0
    x.untyped_storage().resize_(24)
    x.copy_(values)
    return row


def byteswapped(x):
    x.untyped_storage().byteswap(torch.int16)
    return x.view(torch.int32)


def written_as_booleans(x):
    x.view(torch.bool)[0, :2].fill_(True)


def set_to_a_window(x):
    window = x.new_empty(0).set_(x.untyped_storage(), 1, (2, 2), (1, 2))
    return window.mul_(10)


@pytest.mark.parametrize(
    "use",
    [
        cloned,
        copied_from_the_host,
        filled,
        grown,
        shrunk,
        freed_and_refilled,
        byteswapped,
        written_as_booleans,
        set_to_a_window,
    ],
)
def test_storage_methods(use):
    assert_parity(use, torch.arange(1.0, 7.0).view(2, 3), rtol=0, atol=0)


def test_reading_a_storage():
    values = torch.tensor([[1, 2], [3, 4]], dtype=torch.int16).t()
    storage = values.to("xla").untyped_storage()
    with no_fallback():
        assert storage.device == torch.device("xla", 0)
        assert storage.tolist() == storage.cpu().tolist() == values.untyped_storage().tolist()
        assert torch.UntypedStorage([5, 6], device="xla").tolist() == [5, 6]


def test_addresses_tell_storages_apart():
    weight = torch.ones(4, 4, device="xla")
    twin = weight.clone()
    address = weight.data_ptr()
    weight.add_(1)
    torch_xla.sync()
    assert weight.untyped_storage().data_ptr() == address != twin.data_ptr()
    assert weight[2].data_ptr() == address + 32


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda x: x.untyped_storage()[4:8].cpu(), "slice of a storage"),
        (lambda x: x.untyped_storage()._share_fd_cpu_(), "shared memory"),
        (lambda x: x.untyped_storage().resize_(-1), "negative"),
        (lambda x: x.numpy(), r"Use Tensor.cpu\(\)"),
        (lambda x: torch.empty(0).set_(x.untyped_storage()), "different device"),
        (lambda x: x.apply_(float), "CPU"),
        (np.from_dlpack, "DLPack"),
        (torch.utils.dlpack.to_dlpack, "xla"),
    ],
)
def test_what_needs_host_memory_raises(misuse, complaint):
    x = torch.ones(4).to("xla")
    with pytest.raises((RuntimeError, TypeError, BufferError), match=complaint):
        misuse(x)
    assert x.tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("use", [torch.Tensor.cpu, torch.neg, lambda x: x.fill_(1), torch.clone])
def test_a_tensor_whose_storage_was_freed_raises(use):
    x = torch.ones(4).to("xla")
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="does not fit its storage"):
        use(x)


def test_cpu_storages_are_left_alone():
    storage = torch.UntypedStorage([1, 2], device="cpu")
    assert storage.resize_(1).tolist() == [1]
    assert storage.share_memory_().is_shared()
    assert np.from_dlpack(torch.ones(1)).tolist() == [1]
