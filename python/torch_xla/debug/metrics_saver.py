from podling.diagnostics import save_metrics

__all__ = ["save_metrics"]
