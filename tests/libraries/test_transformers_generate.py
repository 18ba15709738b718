"""Transformers' generate with its default cache: the CPU's results, in a few programs."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves

from support.parity import compiled_modules, no_fallback
from support.tiny_text import arguments, sentences, tokenizer

pytestmark = pytest.mark.long
TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TOKENS | {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.4,
}
T5 = TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
SEQ2SEQ = TOKENS | {"d_model": 16, "init_std": 0.4, "decoder_start_token_id": 1}
for side in "encoder", "decoder":
    SEQ2SEQ |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


def build(kind, auto="CausalLM", **sizes):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return getattr(transformers, f"AutoModelFor{auto}").from_config(config).eval()


def twins(model):
    return model, copy.deepcopy(model).to("xla")


@pytest.fixture(scope="module")
def llama():
    return twins(build("llama", **DECODER))


@pytest.fixture(scope="module")
def t5():
    return twins(build("t5", "Seq2SeqLM", **T5, decoder_start_token_id=0, initializer_factor=3.0))


def prompts(length, side="left"):
    ids = torch.randint(3, 60, (2, length), generator=torch.Generator().manual_seed(length))
    ids[0, : length // 3] = 0
    ids = ids if side == "left" else ids.flip(1)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def tensors_of(result):
    if torch.is_tensor(result):
        return [result]
    fields = dict(result)
    cache = fields.pop("cache", ())
    states = [it for layer in cache for it in layer if it is not None]
    return tree_leaves(fields) + states


def compare(models, inputs, own=lambda device: {}, **options):
    """Gives the number of compiles."""

    def generate(model):
        torch.manual_seed(1)
        moved = {name: it.to(model.device) for name, it in inputs.items()}
        return model.generate(**moved, **own(model.device), **options)

    expected = generate(models[0])
    with no_fallback(), compiled_modules() as modules:
        actual = generate(models[1])
        assert all(it.is_xla for it in tensors_of(actual))
        on_host = [it.cpu() for it in tensors_of(actual)]
    assert type(actual) is type(expected)
    assert type(getattr(actual, "cache", None)) is type(getattr(expected, "cache", None))
    torch.testing.assert_close(on_host, tensors_of(expected), rtol=1e-3, atol=1e-3)
    return len(modules)


def assert_steady(models, lengths=(5, 17, 32), side="left", at_most=4, **options):
    first, *others = (compare(models, prompts(it, side), **options) for it in lengths)
    assert first <= at_most
    assert not any(others)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 50},
        {"max_new_tokens": 30, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2, **DETAILS},
        {"max_new_tokens": 30, "do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
        {"max_new_tokens": 30, "num_beams": 2, **DETAILS},
    ],
)
def test_prompts_of_one_bucket_share_a_few_programs(llama, options):
    assert_steady(llama, **options)


def test_the_cache_grows_in_a_few_steps(llama, monkeypatch):
    from podling.integrations.generation import buckets

    monkeypatch.setattr(buckets, "_ROOMS", (20, 80))
    assert_steady(llama, (5, 9), at_most=6, min_new_tokens=140, max_new_tokens=140)


def test_a_returned_cache_can_be_continued(llama):
    def converse(model):
        ids = prompts(7)["input_ids"][1:].to(model.device)
        first = model.generate(ids, max_new_tokens=4, return_dict_in_generate=True)
        return model.generate(first.sequences, cache=first.cache, max_new_tokens=2).tolist()

    assert converse(llama[1]) == converse(llama[0])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_sliding_window(attention):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    model = build("gemma3_text", **DECODER | layers, head_dim=8, sliding_window=8)
    model.set_attn_implementation(attention)
    assert_steady(twins(model), (2, 8, 32), min_new_tokens=20, max_new_tokens=20)


def test_a_window_is_all_that_is_kept():
    models = twins(build("mistral", **DECODER, sliding_window=8))
    inputs = {"input_ids": prompts(12)["input_ids"][1:]}
    compare(models, inputs, max_new_tokens=9, **DETAILS)
    result = models[1].generate(inputs["input_ids"].to("xla"), max_new_tokens=9, **DETAILS)
    assert result.cache.layers[0].keys.untyped_storage().nbytes() == 8 * 8 * 4


def test_absolute_positions_up_to_the_last():
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "n_positions": 50, "initializer_range": 0.4}
    assert_steady(twins(build("gpt2", **TOKENS, **sizes)), (34, 49), max_length=50)


def test_the_callers_callbacks_get_the_device_and_no_padding(llama):
    import transformers

    lengths = []

    def own(device):
        bonus, stop = torch.linspace(0, 2, 64).to(device), torch.tensor([7, 7]).to(device)

        def favour(ids, scores):
            assert ids.device == scores.device == device
            lengths.append(ids.size(1))
            return scores + bonus

        def is_done(ids, scores):
            assert scores[-1].device == device
            return (ids[:, -2:] == stop).all(1)

        least = transformers.MinLengthLogitsProcessor(45, 2, device=device)
        return {"logits_processor": [favour, least], "stopping_criteria": [is_done]}

    assert_steady(llama, (5, 9), own=own, at_most=5, max_new_tokens=12, **DETAILS)
    assert lengths == [*range(5, 17)] * 2 + [*range(9, 21)] * 2
    assert_steady(llama, max_new_tokens=9, prefix_allowed_tokens_fn=lambda _, ids: [ids[-2], 9])


def test_a_streamer_gets_the_prompt_and_each_token(llama):
    class Streamer(list):
        def put(self, ids):
            self.append(ids.view(2, -1))

        def end(self):
            pass

    streamer, inputs = Streamer(), {name: it.to("xla") for name, it in prompts(6).items()}
    result = llama[1].generate(**inputs, max_new_tokens=9, streamer=streamer)
    assert torch.cat(streamer, 1).tolist() == result.tolist()


def test_a_hook_sees_no_padding():
    def steer(_module, _inputs, output):
        output[:, -1] += 1

    models = twins(build("llama", **DECODER))
    for model in models:
        model.model.layers[0].mlp.register_forward_hook(steer)
    assert compare(models, prompts(6), max_new_tokens=12, **DETAILS) <= 4


@pytest.mark.parametrize(
    "options",
    [
        {"output_hidden_states": True, "return_dict_in_generate": True},
        {"output_attentions": True, "return_dict_in_generate": True},
        {"use_cache": False},
    ],
)
def test_what_buckets_would_change_is_the_cpus(options):
    model = build("llama", **DECODER)
    model.set_attn_implementation("eager")
    compare(twins(model), {"input_ids": prompts(5)["input_ids"][1:]}, max_new_tokens=2, **options)


def test_alibi_keeps_the_default_cache():
    model = build("bloom", **TOKENS, hidden_size=16, n_layer=1, n_head=2)
    compare(twins(model), prompts(5), max_new_tokens=2)


def test_a_recurrent_state_takes_in_no_padding():
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    models = twins(build("lfm2", **DECODER | layers, block_auto_adjust_ff_dim=False))
    assert compare(models, prompts(7), min_new_tokens=20, max_new_tokens=20) <= 8


def test_peft():
    import peft

    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    assert_steady(twins(peft.get_peft_model(build("llama", **DECODER), lora)), max_new_tokens=12)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    models = twins(peft.get_peft_model(build("llama", **DECODER), prompt))
    compare(models, prompts(5), max_new_tokens=2)


def test_a_pipeline(llama):
    import transformers

    def write(model, text):
        torch.manual_seed(0)
        writer = transformers.pipeline(
            "text-generation", copy.deepcopy(model), tokenizer=tokenizer(), device=model.device
        )
        return writer(text)

    for text, at_most in ("w5 w6", 4), ("w9 w8 w7 w6 w5", 0):
        with compiled_modules() as modules:
            actual = write(llama[1], text)
        assert actual == write(llama[0], text)
        assert len(modules) <= at_most


@pytest.mark.parametrize("options", [DETAILS, {"num_beams": 2, **DETAILS}, {"do_sample": True}])
def test_t5(t5, options):
    assert_steady(t5, side="right", min_new_tokens=20, max_new_tokens=20, **options)


def test_t5_with_a_static_cache(t5):
    options = {"cache_implementation": "static", "min_new_tokens": 20, "max_new_tokens": 20}
    assert compare(t5, prompts(6, "right"), **options) <= 4


@pytest.mark.parametrize(
    "kind",
    [
        "bart",
        "blenderbot",
        "blenderbot-small",
        "m2m_100",
        "marian",
        "mbart",
        "mt5",
        "pegasus",
        "umt5",
    ],
)
def test_encoders_that_are_padded(kind):
    sizes = T5 | {"decoder_start_token_id": 0} if "t5" in kind else SEQ2SEQ
    models = twins(build(kind, "Seq2SeqLM", **sizes))
    assert_steady(models, (5, 20), "right", min_new_tokens=4, max_new_tokens=4, **DETAILS)


@pytest.mark.parametrize("beams", [1, 2])
def test_seq2seq_trainer_stops_compiling(t5, tmp_path, beams):
    import transformers as hf

    def predict(model):
        options = {"predict_with_generate": True, "per_device_eval_batch_size": 2}
        settings = hf.Seq2SeqTrainingArguments(**arguments(model.device.type, tmp_path, **options))
        trainer = hf.Seq2SeqTrainer(model, settings, hf.DataCollatorForSeq2Seq(tokenizer(), model))
        for seed in range(2):
            tokens = map(tokenizer(), sentences(8, 33, 48, seed))
            rows = [dict(it, labels=it["input_ids"][::4]) for it in tokens]
            with no_fallback(), compiled_modules() as modules:
                result = trainer.predict(rows, num_beams=beams, max_length=30)
            yield result.predictions.tolist(), result.metrics["test_loss"], len(modules)

    tokens, losses, _ = zip(*predict(t5[0]), strict=True)
    actual_tokens, actual_losses, counts = zip(*predict(t5[1]), strict=True)
    assert t5[1].device.type == "xla"
    assert actual_tokens == tokens
    assert actual_losses == pytest.approx(losses, rel=1e-4)
    assert counts[0] <= 3 + 6  # to generate, and for the loss: exact at first, then in buckets
    assert counts[1] == 0


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"temperature": 1.0}, {"return_timestamps": True}, DETAILS],
)
def test_whisper_stops_compiling(options):
    sizes = {"num_mel_bins": 8, "max_source_positions": 20, "max_target_positions": 40}
    model = build("whisper", "SpeechSeq2Seq", **SEQ2SEQ, **sizes)
    vars(model.generation_config).update(
        lang_to_id={"<|en|>": 4, "<|de|>": 5},
        task_to_id={"transcribe": 6},
        no_timestamps_token_id=50 if options.get("return_timestamps") else 63,
        suppress_tokens=[0, 7],
        begin_suppress_tokens=[2],
        max_length=30,
        _from_model_config=False,
    )
    models = twins(model)
    if options.get("return_timestamps"):  # one pass, as these random times would ask for more
        options = {**options, "force_unique_generate_call": True}
    sounds = torch.randn(4, 2, 8, 40, generator=torch.Generator().manual_seed(0))
    first, *others = (compare(models, {"input_features": it}, **options) for it in sounds)
    assert first <= 8
    assert not any(others)
