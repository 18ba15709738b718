"""Progress lines and TensorBoard summaries."""

from torch_xla._internal.training_log import (
    close_summary_writer,
    get_summary_writer,
    now,
    print_test_update,
    print_training_update,
    write_to_summary,
)

__all__ = [
    "close_summary_writer",
    "get_summary_writer",
    "now",
    "print_test_update",
    "print_training_update",
    "write_to_summary",
]
