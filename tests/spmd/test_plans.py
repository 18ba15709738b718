"""podling.parallelize gives the losses of one device under every kind of plan."""

import copy
import functools
import re
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn

import podling
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from podling import Plan
from podling.parallel import recomputation
from support import workload
from support.jobs import Job
from support.parity import compiled_modules, no_fallback
from support.ranks import everyone
from torch_xla.experimental.distributed_checkpoint import CheckpointManager

pytestmark = pytest.mark.long

eight = Job(__file__, "spmd", 8)
two_hosts = Job(__file__, "hosts", 8)
SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}


def language_model(kind="Llama", head="ForCausalLM", **options):
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**SIZES | options, num_attention_heads=4)
    return getattr(transformers, kind + head)(config)


def token_loss(model, step, device):
    ids = torch.randint(2, 96, (8, 16), generator=torch.Generator().manual_seed(step)).to(device)
    return model(input_ids=ids, labels=ids).loss


def image_loss(model, step, device):
    return workload.loss_of(model, [it.to(device) for it in workload.batches()[step]])


def train(model, loss_of, device, steps=range(5)):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.3), []
    for step in workload.one_program_a_step(steps) if device == "xla" else steps:
        optimizer.zero_grad()
        (loss := loss_of(model, step, device)).backward()
        optimizer.step()
        losses.append(loss.detach())
    return [it.item() for it in losses]


def assert_cpu_losses(model, plan, loss_of):
    reference, keys = copy.deepcopy(model), list(model.state_dict())
    assert podling.parallelize(model, plan) is model
    assert list(model.state_dict()) == keys
    with no_fallback():
        losses = train(model, loss_of, "xla")
    assert losses == pytest.approx(train(reference, loss_of, "cpu"), abs=1e-4)


def shard_of(tensor):
    return podling.sharding_report(tensor).tensors[0].shard_shape


@eight
def test_the_default_plan_splits_every_weight():
    model = language_model(tie_word_embeddings=True)
    assert_cpu_losses(model, None, token_loss)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert all(8 * torch.Size(shard_of(it)).numel() == it.numel() for it in model.parameters())


@eight
def test_tensor_and_context_parallelism_follow_transformers_plan():
    model = language_model()
    assert_cpu_losses(model, Plan(tensor=2, context=2, recompute=("all", "cheap")), token_loss)
    mlp = model.model.layers[0].mlp
    assert (shard_of(mlp.up_proj.weight), shard_of(mlp.down_proj.weight)) == ((32, 8), (8, 32))


@eight
def test_experts():
    model = language_model("Mixtral", num_local_experts=4, num_key_value_heads=2)
    assert_cpu_losses(model, Plan(expert=4, recompute="all"), token_loss)
    assert shard_of(model.model.layers[0].mlp.experts.down_proj)[0] == 1


@eight
def test_an_encoder():
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = language_model("XLMRoberta", "ForMaskedLM", **still)
    assert_cpu_losses(model, Plan(data=2, tensor=2, recompute="cheap"), token_loss)


@eight
def test_a_model_without_blocks_keeps_its_marks():
    xr.use_spmd()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.Tanh(), nn.Linear(16, 8))
    reference = copy.deepcopy(model)
    xs.mark_sharding(model.to("xla")[1].weight, xs.get_1d_mesh("own"), ("own", None))
    podling.parallelize(model, Plan(data=4, tensor=2))
    expected = train(reference, image_loss, "cpu")
    assert train(model, image_loss, "xla") == pytest.approx(expected, abs=1e-4)
    assert (shard_of(model[1].weight), shard_of(model[3].weight)) == ((2, 192), (8, 8))


@eight
def test_an_earlier_optimizer_keeps_its_parameters():
    model, x = nn.LSTM(8, 8, batch_first=True), torch.ones(8, 3, 8)
    optimizer, expected = torch.optim.SGD(model.parameters()), model(x)[0].detach()
    actual, _ = podling.parallelize(model)(x.to("xla"))
    torch.testing.assert_close(actual.cpu(), expected)
    assert optimizer.param_groups[0]["params"][0] is model.weight_ih_l0


@eight
def test_recomputation_repeats_only_what_it_should():
    def products(how):
        model = podling.parallelize(workload.model(depth=2), Plan(recompute=how))
        with compiled_modules() as modules:
            image_loss(model, 0, "xla").backward()
            torch_xla.sync(wait=True)
        return modules[-1].count("dot_general"), "optimization_barrier" in modules[-1]

    (plain, _), cheap, everything = map(products, ("none", "cheap", "all"))
    assert (cheap, everything[0] > plain) == ((plain, True), True), (plain, cheap, everything)
    block, hidden = nn.Sequential(nn.Linear(4, 10)), torch.zeros(5, 4)
    rooms = (400, 200, 199)
    assert [recomputation.choose(block, hidden, it) for it in rooms] == ["none", "cheap", "all"]


@eight
def test_recomputation_draws_the_same_numbers():
    def gradient(how):
        model = language_model("XLMRoberta", "ForMaskedLM")
        token_loss(podling.parallelize(model, Plan(recompute=how)), 0, "xla").backward()
        return model.roberta.encoder.layer[0].attention.self.query.weight.grad.cpu()

    torch.testing.assert_close(gradient("cheap"), gradient("none"))


@eight
def test_running_statistics_are_not_updated_twice():
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(2))
    with pytest.warns(UserWarning, match="0, 1 would update running statistics twice"):
        model = podling.parallelize(nn.Sequential(*blocks), Plan(recompute="all"))
    model(torch.ones(8, 4, device="xla")).sum().backward()
    assert model[0][1].num_batches_tracked.item() == 1


@eight
def test_bad_plans_say_what_to_change_and_leave_the_model():
    model = language_model()
    for plan, text in [
        (Plan(fsdp=4, data=1), "has fsdp 4, but there are 8 device(s)"),
        (Plan(tensor=8), "num_key_value_heads = 4. Choose a divisor of 4"),
        (Plan(expert=2), "the model has 0 experts"),
        (Plan(recompute=("all",)), "what 1 blocks recompute, but the model has 2"),
        (Plan(parameters=5), "for a model of 5 parameters"),
    ]:
        with pytest.raises(ValueError, match=re.escape(text)):
            podling.parallelize(model, plan)
    assert model.device.type == "cpu"


@eight
def test_a_model_on_meta_is_filled_from_a_hub_folder_and_saved_back():
    reference = language_model(tie_word_embeddings=True)
    with tempfile.TemporaryDirectory() as folder:
        reference.save_pretrained(f"{folder}/in", max_shard_size="20KB")
        with torch.device("meta"):
            model = type(reference)(reference.config)
        podling.parallelize(model, Plan(tensor=2))
        with pytest.raises(RuntimeError, match="were built on meta"):
            token_loss(model, 0, "xla")
        with pytest.raises(ValueError, match=r"lacks model\.\S+ and"):
            podling.load_weights(model, sorted(Path(folder, "in").glob("*.safetensors"))[0])
        podling.load_weights(model, f"{folder}/in")
        assert shard_of(model.lm_head.weight) == (48, 8)
        expected = train(reference, token_loss, "cpu")
        assert train(model, token_loss, "xla") == pytest.approx(expected, abs=1e-4)
        podling.save_weights(model, f"{folder}/out")
        saved = type(reference).from_pretrained(f"{folder}/out")
        torch.testing.assert_close(saved.state_dict(), reference.state_dict())
        with pytest.raises(FileExistsError):
            podling.save_weights(model, f"{folder}/in")


@eight
def test_files_with_other_names_than_the_models():
    import transformers as hf

    experts = language_model("Mixtral", num_local_experts=12, num_key_value_heads=2)
    sizes = {name: it for name, it in SIZES.items() if name != "vocab_size"}
    vit = hf.ViTForImageClassification(hf.ViTConfig(**sizes, num_attention_heads=4, image_size=32))
    vit.register_buffer("number", torch.tensor(3.0))
    for reference in (experts, vit):
        with tempfile.TemporaryDirectory() as folder:
            reference.save_pretrained(f"{folder}/in", max_shard_size="100KB")
            with torch.device("meta"):
                model = type(reference)(reference.config)
                if reference is vit:
                    model.register_buffer("number", torch.tensor(0.0))
            podling.load_weights(podling.parallelize(model), f"{folder}/in")
            expected = reference.state_dict()
            torch.testing.assert_close(model.state_dict(), expected, check_device=False)
            podling.save_weights(model, f"{folder}/out")
            saved = type(reference).from_pretrained(f"{folder}/out").state_dict()
            torch.testing.assert_close(saved, {name: expected[name] for name in saved})


@eight
def test_a_cache_that_is_asked_for_is_filled_once():
    model, ids = language_model(), torch.arange(128).view(8, 16) % 96

    def continued(model, ids):
        cache = model(input_ids=ids[:, :8], use_cache=True).past_key_values
        loss = model(input_ids=ids[:, 8:], labels=ids[:, 8:], past_key_values=cache).loss
        loss.backward()
        return cache.get_seq_length(), loss.cpu(), model.model.embed_tokens.weight.grad.cpu()

    expected = continued(copy.deepcopy(model), ids)
    podling.parallelize(model, Plan(recompute="all"))
    torch.testing.assert_close(continued(model, ids.to("xla")), expected)
    assert model(input_ids=ids.to("xla")).past_key_values is None


@eight
def test_weights_that_the_device_draws_take_few_programs():
    torch.manual_seed(0)
    with compiled_modules() as modules, torch.device("xla"):
        model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(150)))
        podling.parallelize(model)
    assert 0 < sum(it.count("\n") for it in modules) < 1000
    torch.manual_seed(0)
    for layer in model:
        expected = nn.Linear(8, 8, bias=False, device="xla").weight.cpu()
        assert torch.equal(layer.weight.cpu(), expected)
    assert shard_of(model[-1].weight) == (1, 8)


@eight
def test_auto_splits_a_script_without_marks():
    xs.auto_policy("", None, None)
    model = workload.model(depth=2)
    expected = train(copy.deepcopy(model), image_loss, "cpu")
    assert train(model.to("xla"), image_loss, "xla") == pytest.approx(expected, abs=1e-4)
    assert torch.Size(shard_of(model.head.weight)).numel() == model.head.weight.numel() / 8
    assert shard_of(model(workload.batches()[0][0].to("xla"))) == (1, 8)


@eight
def test_auto_under_trainer_which_resumes():
    from transformers import Trainer, TrainingArguments

    def run(folder, resumes=None, **options):
        ids = torch.randint(96, (48, 16), generator=torch.Generator().manual_seed(0))
        options |= {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "disable_tqdm": True}
        data = [{"input_ids": it, "labels": it} for it in ids]
        trainer = Trainer(language_model(), TrainingArguments(folder, **options), None, data)
        trainer.train(resumes)
        return trainer, [it["loss"] for it in trainer.state.log_history if "loss" in it]

    xr.use_spmd(auto=True)
    with tempfile.TemporaryDirectory() as folder:
        _, losses = run(f"{folder}/first")
        trainer, resumed = run(f"{folder}/second", f"{folder}/first/checkpoint-3")
    assert resumed == pytest.approx(losses, abs=1e-4)
    weight = trainer.model.lm_head.weight
    assert shard_of(weight) == shard_of(trainer.optimizer.state[weight]["exp_avg"]) == (12, 32)


@two_hosts
def test_hosts_resume_under_another_plan_and_share_out_files():
    make = functools.partial(workload.model, depth=2)
    expected = train(make(), image_loss, "cpu", range(10))
    with tempfile.TemporaryDirectory() as own:
        folder = everyone(own)[0]
        first = podling.parallelize(make(), Plan(data=2, tensor=2, recompute="cheap"))
        losses = train(first, image_loss, "xla")
        CheckpointManager(folder, 1).save(4, first.state_dict())
        podling.save_weights(first, f"{folder}/weights")

        second, third = (podling.parallelize(make()) for _ in range(2))
        CheckpointManager(folder, 1).restore(4, second.state_dict())
        podling.load_weights(third, f"{folder}/weights")
        torch.testing.assert_close(*(it.head.weight.cpu() for it in (second, third)))
        losses += train(second, image_loss, "xla", range(5, 10))
    assert losses == pytest.approx(expected, abs=1e-4)
