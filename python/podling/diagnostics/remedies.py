"""What the user can do about a recompile, in their own code or through a library's arguments."""

from podling import _engine
from podling.diagnostics.recompiles import OF_BATCHES, Summary

# By the kind of change: why it compiles, and what to do where the line is the user's own.
_GENERAL = {
    "shape": (
        "Each new shape is a new program.",
        "Pad to a few sizes, as podling.PadCollator does.",
    ),
    "bucket": (
        "The batches are padded already, and each of their sizes compiles once.",
        "Fewer, larger sizes would compile less, and compute more.",
    ),
    "last batch": (
        "Each number of rows is a program.",
        "Leave out a short last batch with drop_last=True.",
    ),
    "growth": (
        "Each length of a tensor that grows is a new program.",
        "Write into a tensor of the full size, or collect the parts in a list and join them once.",
    ),
    "mask": (
        "This size depends on the values in a tensor, whatever the batch's shape.",
        "Zero the unwanted elements with torch.where instead.",
    ),
    "size": (
        "This size follows a Python number or a count that changes.",
        "Select from a fixed size with a mask, such as torch.arange(size) < n.",
    ),
    "dtype": ("Each dtype is a program.", "Convert the tensor, so that it has one in every step."),
    "argument": (
        "A size, an offset or an option of an op is part of the program.",
        "Keep it fixed, or pass what moves as a tensor of indices.",
    ),
    "branch": (
        "Each path through Python's branches is a program.",
        "Choose on the device with torch.where, or scale by a number that may be 0.",
    ),
    "ops": (
        "Each sequence of ops is a program.",
        "Run each loop and each layer equally often in every step, and mask what is not wanted.",
    ),
    "sharding": (
        "Each sharding of an input is a program.",
        "Mark the tensor with mark_sharding, so that it is split alike in every step.",
    ),
    "outputs": (
        "Every tensor that is still held is a result of the program.",
        "Keep the same ones in every step.",
    ),
}
# These are the fault of what the user passes in, and not of the line that first uses it.
_OF_INPUTS = (*OF_BATCHES, "dtype", "sharding")

# The kind of change, a part of a library's path, and its remedy. The first that fits is taken.
_OF_LIBRARIES = (
    ("shape", "/trl/trainer/", "Set pad_to_multiple_of=128 in the trainer's config."),
    (
        "shape",
        "/sentence_transformers/",
        'Pass processing_kwargs={"text": {"pad_to_multiple_of": 64}} to encode or Transformer.',
    ),
    (
        "shape",
        "/transformers/trainer.py",
        "Give the Trainer a data_collator with pad_to_multiple_of=64.",
    ),
    (
        "shape",
        "/transformers/generation/",
        'Call the tokenizer with padding=True, pad_to_multiple_of=64, padding_side="left".',
    ),
    ("shape", "/torchvision/models/detection/", "Resize the images to one size in the dataset."),
    ("last batch", "/transformers/trainer.py", "Set dataloader_drop_last=True in its arguments."),
    ("growth", "/transformers/generation/", 'Pass cache_implementation="static" to generate.'),
    ("size", "/timm/data/", 'Apply it to the batch before .to("xla"), as in a collate_fn.'),
)


def remedy_for(program: Summary) -> str:
    if (change := program.change) is None or change.kind not in _GENERAL:
        return ""
    reason, remedy = _GENERAL[change.kind]
    if change.kind in _OF_INPUTS:
        involved = {program.cut, *(op[4] for op in program.ops)}
    else:
        involved = set() if change.is_users else {change.stack or program.cut}
        if change.code and not change.is_users:
            remedy = (
                "The line is a library's. If no argument turns it off, give it tensors on the CPU, "
                f"or override its {change.code.co_name}() and {remedy[0].lower()}{remedy[1:]}"
            )
    files = {code.co_filename for stack in involved for code, _ in _engine.frames(stack)}
    fitting = (
        own
        for kind, path, own in _OF_LIBRARIES
        if kind == change.kind and any(path in file for file in files)
    )
    return f"{reason} {next(fitting, remedy)}"
