"""The language model example, with a tiny Llama."""

import codecs
import gzip
import unicodedata

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import finetune_lm.train as finetune_lm
from support.parity import no_fallback
from torch_xla.debug import metrics

WORDS = ["<unk>", "the", "café", "opens", "at", "noon", "and", "closes", "late"]
TEXT = "the café opens at noon\n\nand the café closes late"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=256,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.fixture
def run(llama, tmp_path):
    (tmp_path / "text.txt").write_text(f"{TEXT}\n" * 100, encoding="utf-8")
    flags = f"--model={llama}", f"--data={tmp_path / 'text.txt'}", f"--output={tmp_path / 'out'}"
    return lambda *more: finetune_lm.main([*flags, "--lr=0.02", "--steps=12", *more])


def test_it_learns_what_pytorch_does_at_one_program_a_step(run, tmp_path, capsys):
    _, expected = run("--device=cpu")
    metrics.clear_all()
    with no_fallback():
        before, after = run()
    assert after < 0.7 * before
    assert after == pytest.approx(expected, rel=1e-4)
    # One program evaluates, and the first step also makes the optimizer's state.
    assert metrics.metric_data("ExecuteTime")[0] == 1 + 12 + 1
    assert "compiles:          3\n" in capsys.readouterr().out

    again, _ = run("--device=cpu", f"--model={tmp_path / 'out'}", "--steps=1")
    assert again == pytest.approx(after, rel=1e-5)


def test_an_accelerator_gets_bfloat16(run, monkeypatch, capsys):
    wide, _ = run("--device=cpu", "--steps=1")
    monkeypatch.setattr(finetune_lm, "is_accelerator", lambda device: True)
    narrow, _ = run("--device=cpu", "--steps=1")
    assert "on cpu in bfloat16" in capsys.readouterr().out
    assert 0 < abs(narrow - wide) < 0.01


@pytest.mark.parametrize(
    "raw",
    [
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode() + b"\r\n\r\n",
        TEXT.replace("\n", "\r").encode("utf-16"),
        TEXT.replace("and", "\ufeffand").encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
)
def test_how_a_file_was_saved_makes_no_difference(raw, tmp_path):
    (tmp_path / "text").write_bytes(raw)
    assert finetune_lm.load_text(tmp_path / "text") == TEXT


def test_a_long_text_keeps_every_word_and_its_end_is_held_out(llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    training, held_out = finetune_lm.cut_into_rows(f"{TEXT} " * 2570, tokenizer, 128)
    assert (training.shape, held_out.shape) == ((180, 128), (20, 128))
    assert torch.cat([training, held_out]).flatten().tolist() == tokenizer.encode(TEXT) * 2560


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b" \n", "odd: the file is empty"),
        (codecs.BOM_UTF8 * 2, "odd: the file is empty"),
        (TEXT.encode(), "the text has 10 tokens, but .* need 256; give more text$"),
        (TEXT.encode("cp1252"), "line 1 is not utf-8 text; give --encoding"),
        (gzip.compress(TEXT.encode(), mtime=0), "unpack it as plain text"),
        (b"%PDF-1.7\n", "save it as plain text"),
    ],
)
def test_a_bad_file_ends_with_one_line(run, tmp_path, raw, message):
    (tmp_path / "odd").write_bytes(raw)
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run("--device=cpu", f"--data={tmp_path / 'odd'}")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--data={}", "Is a directory"),
        ("--model={}", "as a causal language model"),
        ("--output={}/text.txt", "is no folder to write in"),
        ("--length=384", "takes at most 256 tokens"),
        ("--lr=1e30", "the loss is not finite, so nothing was saved"),
    ],
)
def test_bad_flags(run, tmp_path, flag, message):
    with pytest.raises(SystemExit, match=message):
        run("--device=cpu", "--steps=3", flag.format(tmp_path))
    assert not list(tmp_path.glob("out/*"))


def test_a_length_is_whole_blocks(run, capsys):
    with pytest.raises(SystemExit):
        run("--length=200")
    assert "expected a multiple of 128, got 200" in capsys.readouterr().err
