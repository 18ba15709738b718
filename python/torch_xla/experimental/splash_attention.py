from podling.compile.jax.attention import SplashAttentionConfig, splash_attention

__all__ = ["SplashAttention", "SplashAttentionConfig", "splash_attention"]


class SplashAttention:
    apply = staticmethod(splash_attention)
