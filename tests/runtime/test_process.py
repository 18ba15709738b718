"""Starting, interrupting, forking and leaving a process that uses the device."""

import signal
import subprocess
import sys
import textwrap

from support.parity import run_python

# Minutes of work for any device, recorded in an instant.
BUSY = """
import torch, torch_xla
x = torch.eye(4096).to("xla")
for _ in range(400):
    x = x @ x
"""


def test_import_and_cpu_training_start_no_client():
    run = run_python("""
        import torch, torch_xla
        model = torch.nn.Linear(2, 2)
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        torch.manual_seed(1)
        torch_xla.sync()
        print(torch_xla.runtime.device_type() and torch.xla.is_initialized())
    """)
    assert run.stdout == "False\n", run.stderr


def test_a_backward_pass_on_the_cpu_forbids_neither_forking_nor_the_device():
    run = run_python("""
        import os, torch

        def gradient(device):
            x = torch.ones(2, device=device, requires_grad=True)
            (3 * x).sum().backward()
            print(x.grad.tolist(), flush=True)

        import torch_xla
        gradient("cpu")
        if os.fork() == 0:
            gradient("cpu")
            gradient("xla")
            os._exit(0)
        os.wait()
        gradient("xla")
    """)
    assert run.stdout == "[3.0, 3.0]\n" * 4, run.stderr


def test_ctrl_c_interrupts_a_read_and_the_process_exits():
    code = BUSY + textwrap.dedent("""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        x.sum().item()
    """)
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=90)
    assert run.stderr.splitlines()[-1] == "KeyboardInterrupt"
    assert run.returncode == -signal.SIGINT


def test_exit_with_work_in_flight_keeps_its_status_and_output():
    run = run_python("""
        import sys, torch, torch_xla
        x = torch.eye(1024).to("xla")
        for _ in range(5):
            x = x @ x
            torch_xla.sync()
        pending = x + 1
        print("done", end="")
        sys.exit(3)
    """)
    assert (run.returncode, run.stdout, run.stderr) == (3, "done", "")


def test_a_forked_child_is_told_why_it_has_no_device():
    run = run_python("""
        import os, torch, torch_xla
        x = torch.ones(2).to("xla") + 1
        x.cpu()
        loader = torch.utils.data.DataLoader(range(4), batch_size=4, num_workers=1)
        print(next(iter(loader)).tolist(), flush=True)
        if os.fork() == 0:
            try:
                x + 1
            except RuntimeError as error:
                print(error)
            raise SystemExit
        print(os.wait()[1], (x + 1).tolist())
    """)
    loaded, child, parent = run.stdout.splitlines()
    assert loaded == "[0, 1, 2, 3]"
    assert "forked after its parent had used an xla device" in child
    assert parent == "0 [3.0, 3.0]"
