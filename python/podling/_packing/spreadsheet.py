"""Reads a table of labels as people and spreadsheets save it, and finds the files that it names."""

import codecs
import collections
import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from podling import _urls
from podling._packing.options import Options

_FILE_COLUMNS = ("file", "filename", "filepath", "path", "image", "imagename", "imagepath",
                 "imageid", "img", "frame", "name", "id", "folder", "video", "videoid")  # fmt: skip
_LABEL_COLUMNS = ("label", "class", "classname", "category", "target", "labels")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30
_MOST_BYTES = 1 << 30


class Line(NamedTuple):
    number: int
    label: str
    cells: dict[str, str]  # by `column_key`


def column_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", _tidy(name).casefold())


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "").strip()


def _whole(text: str) -> str:
    """Spreadsheets turn 007 into 7, and pandas 7 into 7.0."""
    found = re.fullmatch(r"0*(\d+?)([.,]0+)?", text, re.ASCII)
    return found[1] if found else text


def _label(cell: str) -> str:
    plain = unicodedata.normalize("NFKC", cell)
    if re.fullmatch(r"\d(\.\d+)?[eE]\+\d\d?", plain, re.ASCII) and float(plain).is_integer():
        return str(int(float(plain)))
    return _whole(plain) if _whole(plain).isdigit() else cell


def _refuse_near_twins(lines: Iterable[Line]) -> None:
    """They would silently be two classes."""
    seen: dict[str, Line] = {}
    for line in lines:
        loose = unicodedata.normalize("NFKC", line.label).casefold().rstrip(".")
        # In a table of letters, a and A are meant to differ.
        if len(line.label) > 1 and (first := seen.setdefault(loose, line)).label != line.label:
            raise ValueError(
                f"lines {first.number} and {line.number} have the labels {first.label!r} and "
                f"{line.label!r}. Spell them alike, or tell them apart by more"
            )


def _text(url: str, encoding: str) -> str:
    if _urls.details(url)["size"] > _MOST_BYTES:
        raise ValueError("it is larger than 1 GiB, the most that is read")
    raw = _urls.read(url)
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError("it is a workbook or an archive. Save it as CSV")
    marks = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
    encoding = next((name for mark, name in marks.items() if raw.startswith(mark)), encoding)
    try:
        text = raw.decode(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding} is unknown") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line} is not {encoding}. Save it as CSV UTF-8, or try --encoding cp1252"
        ) from None
    if "\0" in text:
        raise ValueError("it holds NULs. Save it as CSV UTF-8, or give --encoding utf-16-le")
    return re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := [_tidy(cell) for cell in row]):
            yield reader.line_num, cells


class _Files:
    """Finds files by any spelling: a path or its end, with or without extension, or a folder."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact: dict[str, list[str]] = collections.defaultdict(list)
        self._loose: dict[str, dict[str, list[str]]] = collections.defaultdict(dict)
        for name in names:
            parts = _tidy(name).split("/")
            for depth in range(1, len(parts) + 1):
                path = "/".join(parts[:depth])
                if path not in self._exact:
                    is_file = depth == len(parts)
                    for spelling in self._spellings(parts[:depth], is_file):
                        self._loose[spelling][path] = self._exact[path]
                self._exact[path].append(name)

    @staticmethod
    def _spellings(parts: list[str], is_file: bool) -> set[str]:
        stem = parts[-1].rpartition(".")[0] if is_file and "." in parts[-1] else parts[-1]
        ends = [
            "/".join([*parts[i:-1], last]) for i in range(len(parts)) for last in (parts[-1], stem)
        ]
        return {end.casefold() for end in (*ends, _whole(stem))}

    def find(self, cell: str) -> dict[str, list[str]]:
        """The paths that it may mean, each with its files."""
        parts = [part for part in cell.replace("\\", "/").split("/") if part not in ("", ".")]
        ends = ["/".join(parts[i:]) for i in range(len(parts))]  # it may begin above the source
        if exact := next((end for end in ends if end in self._exact), None):
            return {exact: self._exact[exact]}
        # The frames of clip.mp4 are often in a folder named clip.
        video = re.sub(r"(?i)\.(mp4|avi|mov|mkv|webm|mpg)$", "", "/".join(parts))
        loose = (self._loose.get(it.casefold()) for it in ("/".join(parts), video, _whole(cell)))
        return next(filter(None, loose), {})


def _layout(text: str, files: _Files, options: Options) -> tuple[str, int, list[str]]:
    """The delimiter, the number of rows before the first of data, and the columns' names."""
    given = {column_key(it) for it in (options.file_column, options.label_column) if it}
    heads = {it: list(itertools.islice(_rows(text, it), _HEADER_WITHIN)) for it in _DELIMITERS}
    tables = sorted(heads.items(), key=lambda it: -sum(len(row) > 1 for _, row in it[1]))
    for delimiter, rows in tables:
        for place, (_, row) in enumerate(rows):
            keys = [column_key(cell) for cell in row]
            if sum(map(bool, keys)) < 2:
                continue
            if given <= set(keys) if given else set(keys) & {*_FILE_COLUMNS, *_LABEL_COLUMNS}:
                return delimiter, place + 1, keys
            if not given and len(row) == 2 and files.find(row[0]):  # the names are unknown or none
                above = [i for i, (_, it) in enumerate(rows[:place]) if sum(map(bool, it)) > 1]
                is_header = len(above) == 1 and not re.search(r"\.\w+$", rows[above[0]][1][0])
                return delimiter, place if is_header else min([*above, place]), ["file", "label"]
    raise ValueError(
        f"found no header with {' and '.join(sorted(given)) or 'columns such as file and label'}. "
        "Name its columns with --file-column and --label-column"
    )


def _column(
    keys: list[str], given: str | None, usual: Iterable[str], option: str, taken: str
) -> str:
    others = [key for key in keys if key and key != taken]
    unknown = [key for key in others if key not in (*_FILE_COLUMNS, "split")]
    found = [column_key(given)] if given else [key for key in usual if key in others] or unknown[:2]
    if not found or (len(found) > 1 and found[0] not in usual) or keys.count(found[0]) != 1:
        raise ValueError(
            f"its columns are {', '.join(filter(None, keys))}. Choose one with {option}"
        )
    return found[0]


def _lines(text: str, files: _Files, options: Options) -> dict[str, Line]:
    delimiter, skipped, keys = _layout(text, files, options)
    usual_label = next((key for key in _LABEL_COLUMNS if key in keys), "")
    taken = column_key(options.label_column or usual_label)
    file = _column(keys, options.file_column, _FILE_COLUMNS, "--file-column", taken)
    label = _column(keys, options.label_column, _LABEL_COLUMNS, "--label-column", file)
    lines: dict[str, Line] = {}
    for number, row in itertools.islice(_rows(text, delimiter), skipped, None):
        if [column_key(cell) for cell in row] == keys:  # two tables, joined
            continue
        if any(row[len(keys) :]):
            raise ValueError(f"line {number} has more cells than the header. Quote its text")
        cells = dict(itertools.zip_longest(keys, row[: len(keys)], fillvalue=""))
        found = files.find(cells[file])
        if len(found) != 1:
            meanings = (
                f"could be {' or '.join(list(found)[:2])}" if found else "is not in the source"
            )
            raise ValueError(f"line {number} names {cells[file]!r}, which {meanings}")
        line = Line(number, _label(cells[label]), cells)
        for name in itertools.chain(*found.values()) if line.label else ():
            if (first := lines.setdefault(name, line)).label != line.label:
                raise ValueError(
                    f"lines {first.number} and {number} give {name} different labels, "
                    f"{first.label!r} and {line.label!r}"
                )
    _refuse_near_twins(lines.values())
    return lines


def read_labels(url: str, names: Iterable[str], options: Options) -> dict[str, Line]:
    """The line of each file that has a label."""
    try:
        return _lines(_text(url, options.encoding), _Files(names), options)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{url}: {error}.") from None
