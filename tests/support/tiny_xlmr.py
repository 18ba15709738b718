"""An XLM-R that is small enough for tests, and reviews that it can learn."""

import itertools

import torch

SUBJECTS = ["film", "plot", "cast", "music", "ending"]
ADVERBS = ["", "very", "quite", "really very"]
VERDICTS = {"good": "praise", "great": "praise", "bad": "blame", "dull": "blame"}
WORDS = ["<s>", "<pad>", "</s>", "<unk>", "very", "quite", "really", *SUBJECTS, *VERDICTS]


def save_reviews(path):
    reviews = itertools.product(SUBJECTS, ADVERBS, VERDICTS)
    path.write_text("text,label\n" + "".join(f"{s} {a} {v},{VERDICTS[v]}\n" for s, a, v in reviews))


def save_tiny_xlmr(folder):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    tokenizer.save_pretrained(folder)
    config = transformers.XLMRobertaConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=10,
    )
    torch.manual_seed(0)
    transformers.XLMRobertaModel(config).save_pretrained(folder)
