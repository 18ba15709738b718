"""The networks that are timed, in PyTorch. jax_models.py has the same ones."""

import torch
from torch import nn

from vit_spmd.model import Block, VisionTransformer

CLASSES = 10
BERT_VOCABULARY, GPT2_VOCABULARY = 30522, 50257
CACHE_LENGTH = 128


def encoder(width: int, heads: int, depth: int, activation: str) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, activation, batch_first=True)
    return nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)


def transformer(depth: int = 12) -> nn.Module:
    """So narrow that the arithmetic is free and only the cost of each op call counts."""
    return nn.Sequential(encoder(8, 2, depth, "relu"), nn.Flatten(), nn.Linear(4 * 8, CLASSES))


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, CLASSES)
    )


def resnet50() -> nn.Module:
    import torchvision

    return torchvision.models.resnet50(num_classes=CLASSES)


def small_vit() -> nn.Module:
    return VisionTransformer(CLASSES, image_size=32, patch_size=4, width=192, depth=4, heads=3)


class Bert(nn.Module):
    """BERT-base as a classifier, without dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(BERT_VOCABULARY, 768), nn.Embedding(512, 768)
        self.norm, self.encoder = nn.LayerNorm(768), encoder(768, 12, 12, "gelu")
        self.pool, self.head = nn.Linear(768, 768), nn.Linear(768, CLASSES)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.words(tokens) + self.positions.weight[: tokens.shape[1]])
        return self.head(self.pool(self.encoder(x)[:, 0]).tanh())


class CachedBlock(Block):
    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self) -> None:
        super().__init__(768, 12, 0.0)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, 12, CACHE_LENGTH, 64))

    def decode(self, x: torch.Tensor, position: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        query, key, value = (
            project(normed).view(1, 12, 1, 64) for project in (self.query, self.key, self.value)
        )
        self.keys.index_copy_(2, position, key)
        self.values.index_copy_(2, position, value)
        attended = nn.functional.scaled_dot_product_attention(query, self.keys, self.values, mask)
        x = x + self.mix(attended.reshape(1, 768))
        hidden = nn.functional.gelu(self.expand(self.mlp_norm(x)), approximate="tanh")
        return x + self.contract(hidden)


class Gpt2(nn.Module):
    """GPT-2 (124M) with a static cache, from [[token, position]] to the next token's logits."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(GPT2_VOCABULARY, 768), nn.Embedding(1024, 768)
        self.blocks = nn.ModuleList(CachedBlock() for _ in range(12))
        self.norm = nn.LayerNorm(768)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        token, position = inputs[:, 0], inputs[:, 1]
        x = self.words(token) + self.positions(position)
        mask = (torch.arange(CACHE_LENGTH, device=inputs.device) <= position).view(1, 1, 1, -1)
        for block in self.blocks:
            x = block.decode(x, position, mask)  # type: ignore[operator]
        return nn.functional.linear(self.norm(x), self.words.weight)
