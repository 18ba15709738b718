"""What a process of a job tells the agent of `podling run` on its host, if there is one."""

import contextlib
import json
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

from podling_host.base.environment import variable


def exists() -> bool:
    return variable("PODLING_AGENT") is not None


def tell(pipes: Sequence[int] = (), **message: Any) -> bool:
    if not (name := variable("PODLING_AGENT")):
        return False
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line:
        line.settimeout(10)
        line.connect(f"\0{name}")
        socket.send_fds(line, [json.dumps(message).encode()], pipes)
        return line.recv(1) == b"y"
    return False


def label_output(rank: int) -> None:
    """Have this process's lines shown under its rank. Streams that were redirected stay so."""
    if not exists():
        return
    for number, stream in ((1, sys.stdout), (2, sys.stderr)):
        stream.flush()
        theirs, own = os.pipe()
        if tell([theirs], rank=rank, stream=number, inode=os.fstat(number).st_ino):
            os.dup2(own, number)
        os.close(theirs)
        os.close(own)
