"""The arithmetic of one instruction's products. Elementwise work counts only as memory traffic."""

import math

from podling.dry_run.hlo_text import Array, Instruction, integers


def _product(instruction: Instruction) -> float:
    """A dot, a ragged dot or cuBLAS's call. A ragged one multiplies each row by one group."""
    left, result = instruction.operands[0].arrays[0], instruction.arrays[0]
    contracted = instruction.numbers(r"lhs_contracting_dim\w+")
    flops = 2 * result.size * math.prod(left.shape[dim] for dim in contracted)
    # Where the contracted dimension is ragged, the result has a slice for each group.
    if set(instruction.numbers(r"lhs_ragged_dim\w+")) & set(contracted):
        return flops / instruction.operands[2].arrays[0].shape[-1]
    return flops


def _convolution(instruction: Instruction, target: str) -> float:
    # cuDNN's backward calls have the labels and the window of their forward convolution.
    first, second = (operand.arrays[0] for operand in instruction.operands[:2])
    image, kernel, output = first, second, instruction.arrays[0]
    if "BackwardInput" in target:
        image, output = output, first
    elif "BackwardFilter" in target:
        kernel, output = output, second
    image_labels, kernel_labels = instruction.find(r"dim_labels=(\w+)->").split("_")

    def extent(array: Array, labels: str, label: str) -> int:
        return array.shape[labels.index(label)]

    # Taps between the elements of a dilated image, or beyond its size, meet only zeros.
    dilations = integers(instruction.find(r"lhs_dilate=(\w+)")) or [1] * (len(image_labels) - 2)
    taps = math.prod(
        min(extent(kernel, kernel_labels, str(dim)) / step, extent(image, image_labels, str(dim)))
        for dim, step in enumerate(dilations)
    )
    return 2 * output.size * extent(kernel, kernel_labels, "i") * taps


def _attention(instruction: Instruction, target: str) -> float:
    scores = integers(instruction.find(r'"intermediate_tensor_shape".*?"dimensions": ?\[(.*?)\]'))
    # The backward pass computes the scores again, and four gradients.
    products = 5 if "Backward" in target else 2
    # The share that a window and a causal mask leave. Padding is known only at run time.
    window = int(instruction.find(r'"sliding_window_length": ?(\d+)') or 0)
    share = min(window / scores[-1], 1) or 1
    if "CAUSAL" in instruction.find(r'"mask_type": ?"(\w+)'):
        share -= share * share / 2
    head_size = instruction.operands[0].arrays[0].shape[-1]
    return 2 * products * share * math.prod(scores) * head_size


def _grouped_kernel(instruction: Instruction) -> float:
    """An opaque kernel is a grouped product if it has [groups, k, n], [rows, k] and [rows, n]."""
    arrays = [array for it in (instruction, *instruction.operands) for array in it.arrays]
    match sorted((array.shape for array in arrays if len(array.shape) > 1), key=len):
        case [(rows, a), (same, b), (_, k, n)] if rows == same and {a, b} == {k, n}:
            return 2 * rows * k * n
    return 0


def flops_of(instruction: Instruction) -> float:
    target = instruction.find(r'custom_call_target="([^"]*)')
    if target.startswith("__cudnn$fmha"):
        return _attention(instruction, target)
    if target.startswith("__cudnn$conv") or instruction.opcode == "convolution":
        return _convolution(instruction, target)
    if target.startswith("__cublas") or instruction.opcode in ("dot", "ragged-dot", "scaled-dot"):
        return _product(instruction)
    if stated := instruction.find(r'"cost_estimate": ?\{[^}]*"flops": ?"?(\d+)'):
        return int(stated)
    return _grouped_kernel(instruction) if target else 0
