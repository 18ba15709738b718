"""Transformers' `generate` in a few programs.

Its loop runs on the host, where the growing ids compile nothing, and the model sees only buckets.
"""

from podling.integrations.generation import loop, prefill, seq2seq  # noqa: F401
