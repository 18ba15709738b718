"""`device_map="auto"`, `pipeline()` and `SentenceTransformer()` find a TPU, and only that."""

import pytest

from podling.integrations import opt_in
from support.parity import run_python

pytestmark = pytest.mark.long

SCRIPT = """
    import os
    import torch
    import transformers
    from sentence_transformers import SentenceTransformer
    from tokenizers import Tokenizer, models

    folder = os.environ["FOLDER"]
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=4, hidden_size=8, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=8, max_position_embeddings=32, initializer_range=0.5,
    )
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<p>": 0, "a": 1}, unk_token="<p>"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<p>").save_pretrained(
        folder
    )
    load = transformers.AutoModelForSequenceClassification.from_pretrained

    def logits(model):
        return model(torch.tensor([[1, 2, 3]], device=model.device)).logits.cpu()

    def run():
        mapped, encoder = load(folder, device_map="auto"), SentenceTransformer(folder)
        pipelines = [
            transformers.pipeline("text-classification", folder, **options)
            for options in ({}, {"device": 0}, {"device_map": "auto"})
        ]
        kinds = {it.device.type for it in (mapped, encoder, *(it.model for it in pipelines))}
        scores = [it("a")[0]["score"] for it in pipelines]
        return kinds, [logits(mapped), encoder.encode("a"), scores]

    kinds, expected = run()
    assert kinds == {"cpu"} and not torch.xla.is_initialized()

    from podling.integrations import opt_in
    from podling.runtime import plugins

    # Two CPU devices stand in for a TPU's, so that libtpu is never loaded.
    opt_in._has_tpu, plugins.cpu_count = lambda: True, lambda: 2
    kinds, actual = run()
    assert kinds == {"xla"}, kinds
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)

    assert SentenceTransformer(folder, device="cpu").device.type == "cpu"
    assert load(folder).device.type == load(folder, device_map="cpu").device.type == "cpu"
    for device in ("cpu", -1):
        kept = transformers.pipeline("text-classification", folder, device=device)
        assert kept.model.device.type == "cpu"

    torch.xla.mem_get_info = lambda index: (5000, 5000)  # neither holds the model
    split = load(folder, device_map="auto")
    assert {str(it.device) for it in split.parameters()} == {"xla:0", "xla:1"}, split.hf_device_map
    torch.testing.assert_close(logits(split), expected[0])
"""


def test_libraries_find_a_tpu_with_no_argument(tmp_path):
    variables = dict.fromkeys(opt_in._VARIABLES) | {"HF_HUB_OFFLINE": "1", "FOLDER": str(tmp_path)}
    run = run_python(SCRIPT, variables, timeout=900)
    assert run.returncode == 0, run.stderr
    assert "Podling could not" not in run.stderr
    assert "is not available" not in run.stderr
