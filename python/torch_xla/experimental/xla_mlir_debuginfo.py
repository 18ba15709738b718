"""Importing this defines `torch.ops.xla.write_mlir_debuginfo`. In an export, its text is the
location of the ops that made its tensor."""

import torch

from torch_xla._ops import library

library.define("write_mlir_debuginfo(Tensor x, str data) -> Tensor")
library.impl("write_mlir_debuginfo", lambda x, _: x.clone(), "CompositeExplicitAutograd")
torch.library.register_autograd(
    "xla::write_mlir_debuginfo", lambda _, grad: (grad, None), lib=library
)
write_mlir_debuginfo = torch.ops.xla.write_mlir_debuginfo
# A call counts even if its result is dropped.
torch.fx.node.has_side_effect(write_mlir_debuginfo.default)
