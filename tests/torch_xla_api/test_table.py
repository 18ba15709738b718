"""Each name in the tables of docs/reference/torch-xla.md exists, with the signature shown."""

import functools
import inspect
import re
from pathlib import Path

import pytest

import torch_xla

PAGE = (Path(__file__).parents[2] / "docs/reference/torch-xla.md").read_text()
SECTIONS = dict(re.findall(r"^## `(torch_xla\S*)`\n(.*?)(?=^## )", PAGE, re.MULTILINE | re.DOTALL))


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [
        (it.kind, None if it.kind in (it.VAR_POSITIONAL, it.VAR_KEYWORD) else it.name, it.default)
        for it in listed
        if it.name != "self"
    ]


def test_the_page_is_read():
    assert len(SECTIONS) == PAGE.count("\n## `") > 10


@pytest.mark.parametrize("module", SECTIONS)
def test_names_and_signatures(module):
    cells = re.findall(r"^\| (`.*?`) \|", SECTIONS[module], re.MULTILINE)
    entries = re.findall("`(.*?)`", " ".join(cells))
    assert entries
    for entry in entries:
        name, is_call, shown = entry.removesuffix(")").partition("(")
        found = functools.reduce(getattr, f"{module}.{name}".split(".")[1:], torch_xla)
        if inspect.isbuiltin(found):  # the engine's functions have theirs in the docstring
            assert found.__doc__.startswith(entry)
        elif is_call:
            expected = parameters(eval(f"lambda {shown.removesuffix(', ...')}: None"))
            actual = parameters(found)
            assert actual[: len(expected)] == expected, name
            required = [it for it in actual if it[1] and it[2] is inspect.Parameter.empty]
            assert all(it in expected for it in required), name
