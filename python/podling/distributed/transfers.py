"""Sending a tensor from one replica's device to another's."""

import zlib

import torch

from podling import _engine
from podling.job import job
from podling.runtime import ranks
from podling.runtime.devices import require_xla


class Transfer:
    """One end. It is carried out as soon as the other has been posted, and blocks neither."""

    def __init__(
        self, tensor: torch.Tensor, is_send: bool, peer: int | None, channel: str, label: str
    ) -> None:
        """Ends of one channel are paired in order. A `peer` of None is any replica."""
        what = f"{'send' if is_send else 'recv'} of {tensor.dtype} {list(tensor.shape)} {label}"
        if peer == ranks.global_ordinal():
            raise ValueError(f"{what}: that is this rank itself.")
        self._target = None if is_send else tensor.detach()
        self._peer = peer or 0
        # An empty tensor has no buffer, so one element stands for it.
        size = max(tensor.numel(), 1)
        if is_send and tensor.numel():
            vector = tensor.detach().to("xla").reshape(size)
        else:
            vector = torch.zeros(size, dtype=tensor.dtype, device="xla")
        (self._vector,) = torch.ops.podling.optimization_barrier([vector])
        self._posted = None
        if not job.current().is_dry_run:
            number = zlib.crc32(channel.encode())
            self._posted = _engine.post_transfer(self._vector, is_send, peer, number, what)

    def is_paired(self) -> bool:
        return self._posted is None or self._posted.is_settled

    def wait(self) -> int:
        """Return the replica at the other end."""
        if self._posted is not None:
            _engine.flush()  # the other end may need this one's collectives first
            self._peer, self._posted = _engine.complete_transfer(self._posted, self._vector), None
        target, self._target = self._target, None
        if target is not None and target.numel():
            target.copy_(self._vector.view(target.shape))
        self._vector = torch.empty(0)
        return self._peer


def _over_channel(op: str, tensor: torch.Tensor, channel_id: int) -> torch.Tensor:
    require_xla(op, tensor)
    Transfer(tensor, op == "send", None, f"xm/{channel_id}", f"on channel {channel_id}").wait()
    return tensor


def send(value: torch.Tensor, channel_id: int) -> torch.Tensor:
    """To the replica that calls `recv` with this channel."""
    return _over_channel("send", value, channel_id)


def recv(output: torch.Tensor, channel_id: int) -> torch.Tensor:
    """Fill `output` from the replica that calls `send` with this channel."""
    return _over_channel("recv", output, channel_id)
