"""Libraries take xla only where there is a TPU or the user has asked for it."""

import textwrap

import pytest

from podling.integrations import opt_in
from support.parity import run_python

pytestmark = pytest.mark.long
UNSET = dict.fromkeys(opt_in._VARIABLES) | {"HF_HUB_OFFLINE": "1"}


def run(code, **variables):
    done = run_python(textwrap.dedent(code), UNSET | variables, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "Podling could not" not in done.stderr
    return done.stdout.splitlines()[-1]


@pytest.mark.parametrize("first", ["accelerate", "transformers.trainer"])
def test_trainer_stays_on_the_cpu_until_torch_xla_is_imported(first, tmp_path):
    code = f"""
        import {first}
        from concurrent.futures import ThreadPoolExecutor
        import torch
        from accelerate.state import AcceleratorState
        from transformers import Trainer, TrainingArguments

        class Model(torch.nn.Linear):
            def forward(self, x):
                return {{"loss": super().forward(x).square().mean()}}

        def train():
            options = TrainingArguments({str(tmp_path)!r}, max_steps=2)
            trainer = Trainer(Model(2, 2), options, train_dataset=[{{"x": torch.ones(2)}}] * 8)
            trainer.train()
            return trainer.model.weight.device.type

        before = train()
        assert not torch.xla.is_initialized()
        assert ThreadPoolExecutor().submit(AcceleratorState).result().device.type == "cpu"
        import torch_xla
        print(before, train())
    """
    assert run(code) == "cpu xla"


def test_diffusers_denoises_on_either_device():
    pytest.importorskip("diffusers")
    code = """
        import torch
        from diffusers import DDIMPipeline, DDIMScheduler, StableDiffusionPipeline, UNet2DModel
        from diffusers.pipelines.stable_diffusion import pipeline_stable_diffusion as module

        unet = UNet2DModel(
            8, 1, 1, block_out_channels=(8, 8), norm_num_groups=2, layers_per_block=1,
            down_block_types=("DownBlock2D", "AttnDownBlock2D"),
            up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        )
        pipeline = DDIMPipeline(unet, DDIMScheduler())

        def draw():
            generator = torch.Generator().manual_seed(0)
            return pipeline(generator=generator, num_inference_steps=2, output_type="np").images

        expected = draw()
        assert not module.XLA_AVAILABLE and not torch.xla.is_initialized()
        import torch_xla
        assert module.XLA_AVAILABLE
        pipeline.to("xla")
        torch.testing.assert_close(draw(), expected, atol=1e-4, rtol=0)
        print(unet.device.type)
    """
    assert run(code) == "xla"
