"""sentence-transformers against its own run on the CPU."""

import pytest
import torch

from support import tiny_text
from support.parity import compiles, no_fallback
from support.tiny_text import arguments, assert_same_logs, bert, logs, sentences, train

pytestmark = pytest.mark.long


@pytest.fixture
def load(tmp_path):
    from sentence_transformers import SentenceTransformer

    bert("BertModel").save_pretrained(tmp_path / "model")
    tiny_text.tokenizer().save_pretrained(tmp_path / "model")
    return lambda device: SentenceTransformer(str(tmp_path / "model"), device=device)


@pytest.mark.parametrize("options", [{}, {"convert_to_tensor": True, "normalize_embeddings": True}])
def test_encode_stops_compiling(load, options):
    on_cpu, model, counts = load("cpu"), load("xla"), []
    for seed, count in enumerate((73, 42, 75, 110, 47)):
        texts, before = sentences(count, 33, 48, seed), compiles()
        with no_fallback():
            actual = model.encode(texts, **options)
        expected = on_cpu.encode(texts, **options)
        assert not options or actual.is_xla
        torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-5)
        counts.append(compiles() - before)
    assert not any(counts[1:])


def test_tokens_keep_their_shapes(load):
    on_cpu, model, texts = load("cpu"), load("xla"), sentences(3, 17, 21)
    model.encode(sentences(3, 5, 7))
    assert model.preprocess(texts)["input_ids"].shape == on_cpu.preprocess(texts)["input_ids"].shape
    actual, expected = (it.encode(texts, output_value=None)[0] for it in (model, on_cpu))
    torch.testing.assert_close(actual["token_embeddings"].cpu(), expected["token_embeddings"])


def test_its_trainer_stops_compiling(load, tmp_path):
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    def run(device):
        lengths = {"anchor": (9, 16), "positive": (33, 48), "negative": (33, 48)}
        data = {name: sentences(24, *it, len(name) + ord(name[0])) for name, it in lengths.items()}
        options = arguments(device, tmp_path, per_device_train_batch_size=4, num_train_epochs=1)
        model, settings = load(device), st.SentenceTransformerTrainingArguments(**options)
        trainer = st.SentenceTransformerTrainer(
            model, settings, Dataset.from_dict(data), loss=MultipleNegativesRankingLoss(model)
        )
        return train(trainer), logs(trainer)

    with no_fallback():
        counts, actual = run("xla")
    assert_same_logs(actual, run("cpu")[1])
    assert not any(counts[2:])
