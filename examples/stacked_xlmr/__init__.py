from stacked_xlmr.model import StackedEncoders

__all__ = ["StackedEncoders"]
