"""Bad input raises an exception that names the cause, and the process carries on."""

import shutil
import subprocess

import pytest
import torch

import torch_xla
from podling.runtime import plugins
from podling_host.cluster import tpu_host
from support.parity import run_python


def refusal(monkeypatch, **variables):
    for name, value in {"PJRT_DEVICE": "", "PJRT_LIBRARY_PATH": "", **variables}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(plugins._engine, "started", lambda: False)
    with pytest.raises(RuntimeError) as raised:
        plugins.choose()
    return str(raised.value)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"PJRT_DEVICE": "GPU"}, "PJRT_DEVICE is 'GPU', but the known devices are TPU, CUDA, CPU"),
        ({"PJRT_LIBRARY_PATH": "/no/plugin.so"}, "'/no/plugin.so', but there is no such file"),
        ({"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "two"}, "CPU_NUM_DEVICES is 'two'"),
        ({"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "0"}, "from 1 to 127"),
    ],
)
def test_bad_variables(monkeypatch, variables, expected):
    assert expected in refusal(monkeypatch, **variables)


def test_a_missing_plugin_says_what_to_install(monkeypatch):
    monkeypatch.setattr(plugins, "find_spec", lambda name: None)
    assert "podling[tpu]" in refusal(monkeypatch, PJRT_DEVICE="TPU", TPU_LIBRARY_PATH="")


def test_the_tpu_is_chosen_only_with_its_chips(monkeypatch, tmp_path):
    monkeypatch.setattr(tpu_host, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(plugins, "NVIDIA_CONTROL", tmp_path / "absent")
    message = refusal(monkeypatch, PJRT_DEVICE="TPU", TPU_LIBRARY_PATH="libtpu.so")
    assert "this machine has no TPU device" in message
    monkeypatch.delenv("PJRT_DEVICE")
    assert plugins.device_type() == "CPU"
    (tmp_path / "chip").mkdir()
    (tmp_path / "chip" / "vendor").write_text("0x1ae0\n")
    (tmp_path / "chip" / "device").write_text("0x0063\n")
    assert plugins.device_type() == "TPU"


def test_bad_plugins_are_named_and_a_good_one_still_starts(tmp_path):
    sources = {
        "empty": "int unrelated;",
        "old": "struct { long size, next, a, b; int major, minor; } api = {0, 0, 0, 0, 0, 3};"
        'extern "C" void* GetPjrtApi() { return &api; }',
    }
    compiler = shutil.which("c++")
    for name, source in sources.items():
        command = [compiler, "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / name]
        subprocess.run(command, input=source, text=True, check=True)
    (tmp_path / "text").write_text("not a library")
    run = run_python(f"""
        import os, torch, torch_xla
        for name in ("text", "empty", "old"):
            os.environ["PJRT_LIBRARY_PATH"] = os.path.join({str(tmp_path)!r}, name)
            try:
                torch.ones(1).to("xla")
            except RuntimeError as error:
                print(str(error).splitlines()[0])
        del os.environ["PJRT_LIBRARY_PATH"]
        print((torch.ones(1).to("xla") + 1).item())
    """)
    text, empty, old, total = run.stdout.splitlines()
    assert "cannot load the PJRT plugin" in text
    assert "does not export GetPjrtApi" in empty
    assert "has API version 0.3" in old
    assert total == "2.0"


def test_device_index_out_of_range():
    count = torch_xla.device_count()
    for use in (torch_xla.device, lambda index: torch.ones(1, device=f"xla:{index}")):
        with pytest.raises(RuntimeError, match=f"xla:{count} is out of range"):
            use(count)


def test_mixed_devices():
    x = torch.ones(2).to("xla:0")
    for other in {"cpu", f"xla:{torch_xla.device_count() - 1}"} - {"xla:0"}:
        with pytest.raises(RuntimeError, match=f"two devices, xla:0 and {other}"):
            x + torch.ones(2).to(other)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x @ x,
        lambda x: x + x.T,
        lambda x: torch.cat([x, x.T]),
        lambda x: x.view(4),
        lambda x: x[0].add_(x),
        lambda x: torch.nn.functional.conv1d(x, x[None].transpose(1, 2)),
    ],
)
def test_wrong_shapes_raise_what_the_cpu_raises(call):
    with pytest.raises(RuntimeError) as expected:
        call(torch.ones(2, 3))
    x = torch.ones(2, 3).to("xla") * 2
    with pytest.raises(RuntimeError) as actual:
        call(x)
    assert str(actual.value) == str(expected.value)
    assert x.sum().item() == 12


@pytest.mark.parametrize("read_first", ["failed", "unrelated"])
def test_a_failed_program_takes_only_its_own_tensors(read_first):
    torch_xla.sync()
    earlier = torch.arange(3.0).to("xla")
    unrelated = earlier + 1
    # No device can allocate these 4 PiB.
    failed = torch.ones(1, device="xla").expand(2**25, 2**25) * 2
    with pytest.raises(torch.OutOfMemoryError):
        (unrelated[0] if read_first == "unrelated" else failed[0, 0]).item()
    with pytest.raises(RuntimeError, match="has no value"):
        failed[0, 0].item()
    assert unrelated.tolist() == [1, 2, 3]
    assert (earlier * 2).tolist() == [0, 2, 4]
    torch_xla.sync(wait=True)
