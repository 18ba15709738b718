"""Other libraries that would refuse the device."""

import pytest

from support.parity import run_python


@pytest.mark.parametrize("imports", ["torch_xla, kernels", "kernels, torch_xla"])
def test_hub_kernels_leave_a_model_on_xla_alone(imports):
    pytest.importorskip("kernels")
    run = run_python(f"""
        import torch, {imports}
        layer = torch.nn.ReLU()
        print(kernels.kernelize(layer, mode=kernels.Mode.TRAINING, device="xla") is layer)
    """)
    assert run.stdout == "True\n", run.stderr
