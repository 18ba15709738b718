from podling.compile.jax.attention import SplashAttentionConfig, splash_attention

__all__ = ["SplashAttentionConfig", "splash_attention"]
