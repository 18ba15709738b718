"""A job that goes wrong in the way that its first argument names, as `spmd` or `replicas`."""

import ctypes
import itertools
import os
import sys

import torch

import podling
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr


def work(_ordinal=0):
    fault = sys.argv[1] if xr.host_index() == 1 else None
    x = torch.ones(8).to("xla")
    if xr.is_spmd():
        xs.mark_sharding(x, xs.get_1d_mesh("data"), ("data",))
    for step in itertools.count() if sys.argv[1] == "endless" else range(4):
        if step == 1:
            print("up")
        if step == 2:
            if fault == "branch":
                xm.all_reduce("max", x * 2).sum().item()  # differs
            if fault == "early":
                return
            if fault == "skip":
                xm.rendezvous("elsewhere")
            if fault == "send" or (sys.argv[1] == "shapes" and xr.host_index() == 0):
                xm.send(x, 0)
            if fault == "shapes":
                xm.recv(x[:3], 0)
            if fault == "raise":
                raise ValueError("the real cause")
            if fault == "exit":
                sys.exit(5)
            if fault == "gil":
                ctypes.PyDLL(None).sleep(2 * int(os.environ["PODLING_TIMEOUT"]))
            if sys.argv[1] == "busy":  # on every host, other threads get the GIL once a second
                for _ in range(3 * int(os.environ["PODLING_TIMEOUT"])):
                    ctypes.PyDLL(None).sleep(1)
        total = xm.all_reduce("sum", x).sum().item()  # common
    print("total", total)
    if fault == "unheard":
        xm.send(x, 0)


if __name__ == "__main__":
    if sys.argv[1] == "version" and xr.host_index() == 1:
        podling.__version__ = "0.0.1"
    if sys.argv[1] == "absent" and xr.host_index() == 1:
        sys.exit()
    if sys.argv[2] == "spmd":
        xr.use_spmd()
        work()
    else:
        for _ in range(2 if sys.argv[1] == "twice" else 1):
            torch_xla.launch(work, start_method="fork")
