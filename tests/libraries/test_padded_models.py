"""A Transformers model pads inputs of varying lengths, wherever that changes no result."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import torch_xla
from podling.integrations import transformers_outputs
from podling.integrations import transformers_padding as padding
from support.parity import compiles, no_fallback, no_host_read
from support.tiny_text import SIZES, bert, llama

pytestmark = pytest.mark.long

HEADS = ("", "ForCausalLM", "ForMaskedLM", "ForSeq2SeqLM")
HEADS += ("ForSequenceClassification", "ForTokenClassification")
SMALL = SIZES | {"bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
SMALL |= dict.fromkeys(("d_kv", "head_dim", "embedding_size"), 16)
SMALL |= dict.fromkeys(("rotary_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8)
SMALL |= dict.fromkeys(("d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim", "hidden_dim"), 32)
SMALL |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16)
SMALL |= dict.fromkeys(("pooler_hidden_size", "word_embed_proj_dim"), 32)
SMALL |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4)
SMALL |= dict.fromkeys(("num_key_value_heads", "decoder_attention_heads", "num_experts_per_tok"), 2)
SMALL |= dict.fromkeys(("decoder_layers", "num_decoder_layers", "n_group", "topk_group"), 1)
SMALL |= {"num_hidden_layers": 2, "first_k_dense_replace": 1, "output_router_logits": True}
WINDOWS = {"sliding_window": 6, "local_attention": 6, "use_sliding_window": True}


def batch(length, rows=2, device="cpu", left=False):
    generator = torch.Generator().manual_seed(length)
    ids = torch.randint(3, 64, (rows, length), generator=generator)
    ids[-1, slice(0, length // 3) if left else slice(length // 2, None)] = 0
    inputs = {"input_ids": ids, "attention_mask": ids.ne(0).long()}
    inputs["labels"] = ids.masked_fill(ids == 0, -100)
    return {name: it.to(device) for name, it in inputs.items()}


def tensors(outputs):
    """With those of its cache."""
    found = dict(outputs)
    if (cache := found.pop("cache", None)) is not None:
        parts = [cache]
        if hasattr(cache, "cross_attention_cache"):
            parts = [cache.self_attention_cache, cache.cross_attention_cache]
        found["cache"] = [(it.keys, it.values) for part in parts for it in part.layers]
        found["cached"] = cache.get_seq_length()
    return found


def tiny_models(model_type):
    import transformers

    defaults = transformers.AutoConfig.for_model(model_type)
    names = {defaults.attribute_map.get(name, name): it for name, it in SMALL.items()}
    known = defaults.to_dict().keys() | {"pad_token_id", "decoder_start_token_id"}
    options = {name: it for name, it in names.items() if name in known}
    if model_type == "deepseek_v3":
        del options["head_dim"]
    windows = {name: it for name, it in WINDOWS.items() if name in known}
    for head in HEADS:
        kind = getattr(transformers, "AutoModel" + head)
        config = transformers.AutoConfig.for_model(model_type, **options)
        if type(config) in kind._model_mapping:
            torch.manual_seed(0)
            yield head, kind.from_config(config).eval()
            if windows and head in ("", "ForCausalLM"):
                config = transformers.AutoConfig.for_model(model_type, **options, **windows)
                config.use_cache = False
                yield head, kind.from_config(config).eval()


@pytest.mark.parametrize("model_type", sorted(padding.MODEL_TYPES))
def test_padding_changes_no_output_of_a_known_architecture(model_type):
    padded_heads = set()
    for head, model in tiny_models(model_type):
        for attention in {model.config._attn_implementation, "eager"}:
            model.set_attn_implementation(attention)
            for case in ("right", "left", "no mask", "empty row"):
                inputs = batch(19, left=case == "left") | {"output_hidden_states": True}
                if case == "no mask":
                    del inputs["attention_mask"]
                if case == "empty row":
                    inputs["attention_mask"][0] = 0
                if head == "":
                    del inputs["labels"]
                elif head == "ForSequenceClassification":
                    inputs["labels"] = torch.tensor([0, 1])
                elif head == "ForTokenClassification":
                    inputs["labels"] = inputs["labels"].clamp(max=1)
                elif model.config.is_encoder_decoder:
                    inputs["labels"] = batch(11)["labels"]
                with torch.no_grad():
                    if padded := padding.pad(model, inputs):
                        assert padded["input_ids"].shape == (2, 24)
                        padded_heads.add(head)
                        lengths = padding.lengths_of(model, inputs)
                        actual = transformers_outputs.crop(model(**padded), 2, lengths)
                        torch.testing.assert_close(
                            tensors(actual),
                            tensors(model(**inputs)),
                            rtol=1e-4,
                            atol=1e-4,
                            msg=lambda text, at=(head, attention, case): f"{at}: {text}",
                        )
    assert padded_heads - {""}


def test_a_loop_compiles_once_for_each_bucket_while_it_holds_its_outputs():
    def loop(device):
        model = llama().to(device)
        optimizer, counts, losses = torch.optim.SGD(model.parameters(), 0.1), [], []
        for length in (37, 52, 41, 60, 33, 47, 64, 39, 55, 48):
            outputs = model(**batch(length, device=device))
            outputs.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(outputs[0].item())
            counts.append(compiles())
        return counts, losses

    with no_fallback():
        counts, losses = loop("xla")
    assert losses == pytest.approx(loop("cpu")[1], rel=1e-4)
    assert counts[-1] == counts[2]


def varied(model):
    """On the device, having seen another length."""
    model = copy.deepcopy(model).to("xla")
    model(batch(5, device="xla")["input_ids"])
    return model


def test_outputs_are_the_callers_own_and_a_cache_goes_on():
    def run(model, device):
        inputs = batch(19, device=device)
        outputs = model(inputs["input_ids"], attention_mask=inputs["attention_mask"])
        with torch.no_grad():
            logits = outputs.logits
        loss = logits.view(-1, 64).square().mean()
        gradient = torch.autograd.grad(loss, model.lm_head.weight)
        following = model(inputs["input_ids"][:, :1], cache=outputs.cache).logits
        return outputs, (logits, gradient, following)

    model = llama()
    (plain, expected), (outputs, actual) = run(model, "cpu"), run(varied(model), "xla")
    assert type(outputs) is not type(plain)  # so it was padded
    assert isinstance(outputs, type(plain))
    assert type(pickle.loads(pickle.dumps(outputs))) is type(plain)
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-4)


def test_one_length_is_neither_padded_nor_read():
    model, seen = llama().to("xla"), []
    with no_host_read():
        for _ in range(3):
            seen.append(model(**batch(19, device="xla")).logits.untyped_storage().nbytes())
    assert seen == [2 * 19 * 64 * 4] * 3


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_call_is_repeated_in_the_same_shapes(use_reentrant):
    def gradient(call):
        model = bert("BertModel", hidden_dropout_prob=0.5).to("xla")

        def encode(ids, scale):
            return model(ids).pooler_output.sum() * scale

        scale = torch.ones((), device="xla", requires_grad=True)
        ids = [batch(length, device="xla")["input_ids"] for length in (5, 7)]
        sum(call(encode, it, scale) for it in ids).backward()
        return model.pooler.dense.weight.grad.cpu()

    actual = gradient(partial(checkpoint, use_reentrant=use_reentrant))
    torch.testing.assert_close(actual, gradient(lambda encode, *inputs: encode(*inputs)))


def test_a_variable_turns_padding_off(monkeypatch):
    model = varied(llama())
    assert type(model(**batch(19, device="xla"))).__module__.startswith("podling")
    monkeypatch.setenv("PODLING_PAD_BATCHES", "0")
    assert type(model(**batch(19, device="xla"))).__module__.startswith("transformers")


def test_a_compiled_function_is_left_alone():
    model, inputs = varied(llama()), batch(19, device="xla")
    step = torch_xla.compile(lambda: model(**inputs).loss, full_graph=True)
    expected = pytest.approx(llama()(**batch(19)).loss.item(), rel=1e-4)
    assert step().item() == expected
    assert torch.compile(model, backend="eager", fullgraph=True)(**inputs).loss.item() == expected


@pytest.mark.parametrize(
    ("options", "length", "size"),
    [
        ({"max_position_embeddings": 22}, 19, 22),
        ({"sliding_window": 23}, 19, 22),
        ({"sliding_window": 8}, 19, None),
        ({"sliding_window": 8, "use_cache": False}, 19, 24),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 19, None),
    ],
)
def test_a_bucket_stops_where_the_model_would_act_otherwise(options, length, size):
    from transformers import MistralConfig, MistralForCausalLM

    model = MistralForCausalLM(MistralConfig(**SIZES, num_key_value_heads=2, **options))
    padded = padding.pad(model, batch(length))
    assert (padded and padded["input_ids"].size(1)) == size


def test_what_might_see_the_padding_gets_none():
    import transformers
    from transformers.integrations.neftune import activate_neftune

    class Centred(torch.nn.Module):
        def forward(self, x):
            return x - x.mean(1, keepdim=True)

    hooked, replaced, noisy, with_own_loss = llama(), llama(), llama(), llama()
    hooked.model.norm.register_forward_hook(lambda *_: None)
    replaced.model.norm = Centred()
    activate_neftune(noisy, 5.0)
    with_own_loss.loss_function = lambda logits, **_: logits.mean()
    fourier = transformers.FNetForMaskedLM(transformers.FNetConfig(**SIZES))
    inputs = batch(19)
    assert padding.pad(llama(), inputs)
    for model in (hooked, replaced, noisy, with_own_loss, fourier):
        assert padding.pad(model, inputs) is None
    assert padding.pad(bert("BertForQuestionAnswering"), inputs) is None
    for more in ({"weights": torch.ones(2, 19)}, {"logits_to_keep": 1}, {"ignore_index": 0}):
        assert padding.pad(llama(), inputs | more) is None
    packed = {"input_ids": inputs["input_ids"], "position_ids": torch.arange(19)[None] % 7}
    assert padding.pad(llama(), packed) is None


def test_accelerate_with_lora_and_mixed_precision_stops_compiling():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from peft import LoraConfig, get_peft_model

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, counts = Accelerator(mixed_precision="bf16"), []
    model = get_peft_model(llama(), LoraConfig(task_type="CAUSAL_LM"))
    loader = DataLoader([batch(it) for it in (37, 41, 33, 47, 39, 48)], batch_size=None)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for inputs in loader:
        counts.append(compiles())
        outputs = model(**inputs)
        accelerator.backward(outputs.loss)
        optimizer.step()
        optimizer.zero_grad()
    AcceleratorState._reset_state(reset_partial_state=True)
    assert counts[0] < counts[2] == compiles()
    assert outputs.logits.is_xla
