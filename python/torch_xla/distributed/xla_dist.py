"""Runs a command on every host of a TPU."""

from podling_host.launcher.xla_dist import get_args_parser, main, resolve_and_execute

__all__ = ["get_args_parser", "resolve_and_execute"]

if __name__ == "__main__":
    main()
