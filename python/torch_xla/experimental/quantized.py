"""Importing this defines `torch.ops.quantized_decomposed`, whose ops run as plain arithmetic."""

import torch
import torch.ao.quantization.fx._decomposed

xla_quantize_per_tensor = torch.ops.quantized_decomposed.quantize_per_tensor
xla_quantize_per_channel = torch.ops.quantized_decomposed.quantize_per_channel
# PyTorch/XLA gives this name to the form with an axis.
xla_dequantize_per_tensor = torch.ops.quantized_decomposed.dequantize_per_channel
