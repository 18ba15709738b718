"""Each name in names.txt exists, with the signature shown."""

import functools
import inspect
import re
from pathlib import Path

import pytest

import torch_xla

NAMES = Path(__file__).with_name("names.txt").read_text()
SECTIONS = dict(re.findall(r"^(torch_xla\S*)\n((?:    .*\n)*)", NAMES, re.MULTILINE))


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [
        (it.kind, None if it.kind in (it.VAR_POSITIONAL, it.VAR_KEYWORD) else it.name, it.default)
        for it in listed
        if it.name != "self"
    ]


def test_the_list_is_read():
    assert len(SECTIONS) == NAMES.count("\n\n") > 10


def test_the_pages_notes_are_about_listed_names():
    page = (Path(__file__).parents[2] / "docs/reference/torch-xla.md").read_text()
    cells = re.findall(r"^\| (`.*?`) \|", page.partition("## What is left out")[0], re.MULTILINE)
    noted = re.findall("`(.*?)`", " ".join(cells))
    assert len(noted) > 50
    assert [it for it in noted if not re.search(rf"[ .]{re.escape(it)}\b", NAMES)] == []


@pytest.mark.parametrize("module", SECTIONS)
def test_names_and_signatures(module):
    entries = [line.strip() for line in SECTIONS[module].splitlines()]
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
