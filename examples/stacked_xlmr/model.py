"""Two XLM-R encoders under one linear head. Loading its weights needs no Podling."""

import torch
import transformers
from torch import nn


class StackedEncoders(nn.Module):
    """The second encoder reads the first one's hidden states in place of word embeddings."""

    def __init__(self, pretrained: str, classes: int) -> None:
        super().__init__()
        self.first, self.second = (
            transformers.AutoModel.from_pretrained(
                pretrained,
                dtype=torch.float32,
                add_pooling_layer=False,
                # Dropout would shift the statistics that `standardize` keeps for evaluation.
                hidden_dropout_prob=0.0,
                attention_probs_dropout_prob=0.0,
            )
            for _ in range(2)
        )
        # The vocabulary is two thirds of XLM-R's weights, and a small data set uses little of it.
        self.first.get_input_embeddings().requires_grad_(False)
        self.second.set_input_embeddings(None)
        width = 2 * self.first.config.hidden_size
        # XLM-R gives all texts nearly the same vector, and the head needs their differences.
        self.standardize = nn.BatchNorm1d(width, momentum=0.3, affine=False)
        self.head = nn.Linear(width, classes)
        nn.init.zeros_(self.head.weight)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        # Transformers reads a 2-D mask to see if it is all ones, which would split the step.
        visible = attention_mask.bool()[:, None, None]
        lower = self.first(input_ids, attention_mask=visible).last_hidden_state
        upper = self.second(inputs_embeds=lower, attention_mask=visible).last_hidden_state
        # The second encoder was not pretrained on hidden states and at first loses most of what
        # they say, so the head sees both outputs.
        hidden = torch.cat([lower, upper], dim=-1)
        mask = attention_mask.unsqueeze(-1).to(hidden.dtype)
        return self.head(self.standardize((hidden * mask).sum(1) / mask.sum(1)))
