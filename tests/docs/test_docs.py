"""The docs' links, paths, commands and code agree with the repository."""

import ast
import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import podling
from podling_cli.main import app

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "CONTRIBUTING.md"]
PAGES += sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))
RUNNABLE = ["README.md", "docs/tutorials/first-model.md", "docs/guide/jax.md"]
FOLDERS = ["benchmarks", "docs", "examples", "notebooks", "packaging", "python", "src", "tests"]
SOURCES = (".py", ".pyi", ".cc", ".h", ".ipynb", ".toml")
FENCED = re.compile(r"^```(\w*)\n(.*?)^```\n", re.MULTILINE | re.DOTALL)
# The pages use these without importing them each time.
ALIASES = {
    "podling": "podling",
    "torch_xla": "torch_xla",
    "xm": "torch_xla.core.xla_model",
    "xp": "torch_xla.debug.profiler",
    "xr": "torch_xla.runtime",
    "xs": "torch_xla.distributed.spmd",
}

each_page = pytest.mark.parametrize("page", PAGES)


def text(page):
    return (ROOT / page).read_text()


def prose(page):
    return FENCED.sub("", text(page))


def spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def python_blocks(page):
    return [code for language, code in FENCED.findall(text(page)) if language == "python"]


def command_lines(page):
    """Those of the indented and the fenced shell blocks, and the code spans."""
    blocks = re.findall(r"^    .*", prose(page), re.MULTILINE)
    blocks += [code for kind, code in FENCED.findall(text(page)) if kind in ("", "sh", "bash")]
    return [*"\n".join(blocks).replace("\\\n", " ").splitlines(), *spans(page)]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def expanded(path):
    """`a/{b,c}` stands for two paths."""
    head, _, choices = path.removesuffix("}").partition("{")
    return [head + choice for choice in choices.split(",")]


def exists(dotted):
    found = None
    parts = dotted.split(".")
    for count, part in enumerate(parts, 1):
        try:
            found = getattr(found, part)
        except AttributeError:
            try:
                found = importlib.import_module(".".join(parts[:count]))
            except ModuleNotFoundError:
                return False
    return True


def names_used(code, aliases):
    """Podling's dotted names in the code, whose imports are added to `aliases`."""
    names = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names += [prefix + it.name for it in node.names]
            aliases |= {it.asname or it.name: prefix + it.name for it in node.names}
        elif isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in aliases and re.fullmatch(r"[\w.]+", rest):
                names.append(f"{aliases[first]}.{rest}")
    return [name for name in names if name.partition(".")[0] in ("podling", "torch_xla")]


def unknown_words(line):
    """The subcommands and flags that `podling` lacks, in a command line of any program."""
    commands = typer.main.get_command(app).commands
    unknown = []
    for found in re.finditer(r"(?:^|[ /])podling +(?=(\S.*))", line):
        name, *words = shlex.split(found[1], comments=True) or ["--help"]
        if name in commands:
            known = {"--help", *(flag for it in commands[name].params for flag in it.opts)}
            own = words[: words.index("--")] if "--" in words else words
            unknown += [it for it in own if it[:1] == "-" and it.partition("=")[0] not in known]
        elif name != "--help":
            unknown.append(name)
    return unknown


def test_the_checks_notice_mistakes():
    line = "podling run --host a --sync=. -- podling explian -- python train.py --lr 1"
    assert unknown_words(line) == ["--host", "explian"]
    code = "import torch_xla.debug.metrics as met\nmet.clear_all()\nxm.mark_steps()"
    missing = [name for name in names_used(code, dict(ALIASES)) if not exists(name)]
    assert missing == ["torch_xla.core.xla_model.mark_steps"]
    continued = command_lines("docs/guide/cloud.md")
    assert any("--delete-after" in line and "--setup" in line for line in continued)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_resolve(page):
    broken = []
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose(page)):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_links_every_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in text("README.md")] == []


@each_page
def test_paths_exist(page):
    pattern = rf"(?:^|[ =]|(?<= )\./)((?:{'|'.join(FOLDERS)})/[\w./*-]*)"
    # A file that a command writes need not be there.
    lines = [line.partition(">")[0] for line in command_lines(page)]
    paths = [path for line in lines for path in re.findall(pattern, line)]
    assert [path for path in paths if not any(ROOT.glob(path.rstrip("/")))] == []


@pytest.mark.parametrize("folder", ["src", "python"])
def test_the_layout_is_that_of_the_repository(folder):
    table = text("docs/internals/architecture.md").split(f"| In `{folder}/`")[1].split("\n\n")[0]
    cells = " ".join(re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE))
    listed = [path for it in re.findall("`(.*?)`", cells) for path in expanded(it)]
    assert [path for path in listed if not (ROOT / folder / path).is_dir()] == []
    assert len(listed) > 10


def test_pages_that_code_names_exist():
    files = [path for it in FOLDERS for path in (ROOT / it).rglob("*") if path.suffix in SOURCES]
    code = "\n".join(path.read_text() for path in [*files, ROOT / "Makefile"])
    named = set(re.findall(r"\bdocs/[\w/-]+\.md", code))
    assert named
    assert named - set(PAGES) == set()


@each_page
def test_podling_has_the_subcommands_and_flags(page):
    # The span that ends in a space is a part of the checkpoint format.
    lines = [line for line in command_lines(page) if not line.endswith(" ")]
    assert [word for line in lines for word in unknown_words(line)] == []


@each_page
def test_make_has_the_targets(page):
    targets = set(re.findall(r"^([a-z][\w-]*):", text("Makefile"), re.MULTILINE))
    named = re.findall(r"^ *make ([a-z][\w-]*)", "\n".join(command_lines(page)), re.MULTILINE)
    assert set(named) - targets == set()


@each_page
def test_python_parses_and_its_names_exist(page):
    aliases = dict(ALIASES)
    names = [name for code in python_blocks(page) for name in names_used(code, aliases)]
    for span in spans(page):
        for first, rest in re.findall(rf"(?<![\w./-])({'|'.join(ALIASES)})((?:\.\w+)+)", span):
            names.append(ALIASES[first] + rest)
    assert [name for name in names if not exists(name)] == []


def test_podlings_own_names_are_documented():
    everything = "".join(map(text, PAGES))
    public = [name for name in podling.__all__ if not name.startswith("_")]
    assert [name for name in public if f"podling.{name}" not in everything] == []


@pytest.mark.parametrize("page", RUNNABLE)
def test_blocks_that_stand_alone_run(page, tmp_path):
    blocks = [code for code in python_blocks(page) if code.startswith("import ")]
    assert blocks
    (tmp_path / "train.py").write_text("\n".join(blocks))
    run = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
