"""Stable Diffusion's pipeline and its LoRA training are steady, and match the CPU."""

import copy
import functools

import pytest
import torch

import torch_xla
from support.parity import compiled_modules, compiles, no_fallback

pytestmark = pytest.mark.long
WIDTH = 8
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}


@functools.cache
def parts(device):
    from diffusers import AutoencoderKL, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel

    torch.manual_seed(0)
    unet = UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(WIDTH, WIDTH),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        mid_block_type=None,
        cross_attention_dim=WIDTH,
        attention_head_dim=2,
        norm_num_groups=2,
    )
    vae = AutoencoderKL(block_out_channels=(WIDTH,), norm_num_groups=2)
    sizes = dict.fromkeys(("hidden_size", "intermediate_size"), WIDTH)
    ids = {"vocab_size": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    text = CLIPTextModel(CLIPTextConfig(num_hidden_layers=1, num_attention_heads=2, **sizes, **ids))
    found = {"unet": unet, "vae": vae, "text_encoder": text}
    return {name: it.eval().requires_grad_(False).to(device) for name, it in found.items()}


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<p>", "<s>", "</s>", "a", "red", "cat", "dog"]
    inner = Tokenizer(models.WordLevel({it: n for n, it in enumerate(words)}, unk_token="<p>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<p>", model_max_length=77)


def draw(device, scheduler, prompt, steps, guidance=7.5):
    from diffusers import StableDiffusionPipeline

    unchecked = {"safety_checker": None, "feature_extractor": None}
    pipeline = StableDiffusionPipeline(
        **parts(device),
        **unchecked,
        tokenizer=tokenizer(),
        scheduler=scheduler,
        requires_safety_checker=False,
    )
    options = {"num_inference_steps": steps, "guidance_scale": guidance, "output_type": "np"}
    return pipeline(prompt, generator=torch.Generator().manual_seed(steps), **options).images


@pytest.mark.parametrize(
    ("name", "options", "at_most"),
    [
        ("DDIMScheduler", {"clip_sample": False}, 6),
        ("PNDMScheduler", {"skip_prk_steps": True}, 10),
        ("EulerDiscreteScheduler", {}, 6),
        ("DPMSolverMultistepScheduler", {}, 7),
    ],
)
def test_a_pipeline_compiles_its_denoiser_once(name, options, at_most):
    import diffusers

    scheduler = getattr(diffusers, name)(steps_offset=1, **BETAS, **options)
    for request, limit in (("a cat", 8), at_most), (("a red dog", 20, 5.0), 0):
        with compiled_modules() as modules, no_fallback():
            actual = draw("xla", scheduler, *request)
        expected = draw("cpu", scheduler, *request)
        assert len(modules) <= limit
        assert sum("stablehlo.sine" in it for it in modules) <= 1  # which embeds the timestep
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def train_lora(device, steps):
    """As Diffusers' text-to-image example does, but with noise from the host, to compare."""
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from diffusers import DDPMScheduler
    from diffusers.optimization import get_scheduler
    from diffusers.training_utils import compute_snr
    from peft import LoraConfig

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=device == "cpu")
    vae, text = parts(device)["vae"], parts(device)["text_encoder"]
    unet, noising = copy.deepcopy(parts("cpu")["unet"]), DDPMScheduler(**BETAS)
    torch.manual_seed(0)
    targets = ["to_k", "to_q", "to_v", "to_out.0"]
    unet.add_adapter(LoraConfig(r=2, init_lora_weights="gaussian", target_modules=targets))
    layers = [it for it in unet.to(device).parameters() if it.requires_grad]
    optimizer = torch.optim.AdamW(layers, lr=1e-3)
    rates = get_scheduler("cosine", optimizer, num_warmup_steps=1, num_training_steps=steps)
    samples = [(torch.randn(3, 8, 8), torch.randint(7, (77,))) for _ in range(2 * steps)]
    loader = torch.utils.data.DataLoader(samples, 2)
    unet, optimizer, loader, rates = accelerator.prepare(unet, optimizer, loader, rates)

    host, losses, counts = torch.Generator().manual_seed(0), [], []
    for pixels, ids in loader:
        with accelerator.accumulate(unet.train()):
            latents = vae.encode(pixels).latent_dist.sample(host) * vae.config.scaling_factor
            noise = torch.randn(latents.shape, generator=host).to(device)
            times = torch.randint(1000, (len(latents),), generator=host).to(device)
            noisy, prompts = noising.add_noise(latents, noise, times), text(ids)[0]
            errors = (unet(noisy, times, prompts, return_dict=False)[0] - noise).square()
            snr = compute_snr(noising, times)
            loss = (errors.mean((1, 2, 3)) * snr.clamp(max=5) / snr).mean()
            losses.append(accelerator.gather(loss.repeat(2)).mean().item())
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(layers, 1.0)
            optimizer.step()
            rates.step()
            optimizer.zero_grad()
        loss.detach().item()
        counts.append(compiles())
    AcceleratorState._reset_state(reset_partial_state=True)
    assert {it.device.type for it in layers} == {device}
    return torch.tensor(losses), [it.detach().cpu() for it in layers], counts


def test_a_lora_step_is_steady():
    *expected, _ = train_lora("cpu", 7)
    torch_xla.sync(wait=True)
    before = compiles()
    with no_fallback():
        *actual, counts = train_lora("xla", 7)
    assert counts[2] == counts[-1] <= before + 4
    torch.testing.assert_close(actual, expected)
