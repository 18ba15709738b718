from podling.compile.control.pure import assume_pure

__all__ = ["assume_pure"]
