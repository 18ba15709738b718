"""Where torch_xla 2.0 had `_internal.tpu`."""

from torch_xla._internal.tpu import *  # noqa: F403
