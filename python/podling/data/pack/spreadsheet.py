"""Reads a table of labels as people and spreadsheets save it, and finds the files that it names."""

import codecs
import collections
import csv
import decimal
import io
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from podling.data.pack.options import Options
from podling_host.storage import urls

_FILE_COLUMNS = ("file", "filename", "filepath", "path", "image", "imagename", "imagepath",
                 "imageid", "img", "frame", "name", "id", "folder", "video", "videoid")  # fmt: skip
_LABEL_COLUMNS = ("label", "class", "classname", "category", "target", "labels")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30
_MOST_BYTES = 1 << 30
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([., '\u2019\u00a0\u202f]\d{3})+", re.ASCII)
_FAILED_FORMULA = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|###+)")
_MOST_DIGITS_SHOWN = 11  # a spreadsheet rounds longer numbers when it saves them


class Line(NamedTuple):
    number: int
    label: str
    written: str  # the label's cell
    cells: dict[str, str]  # by `column_key`


def column_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", _tidy(name).casefold())


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "").strip()


def number_in(label: str) -> int | None:
    is_number = re.fullmatch(r"-?[0-9]+", label) or _THOUSANDS.fullmatch(label)
    return int(re.sub(r"[^-0-9]", "", label)) if is_number else None


def _whole(text: str) -> str:
    """Spreadsheets turn 007 into 7, and pandas 7 into 7.0. But 7.000 may be seven thousand."""
    found = re.fullmatch(r"0*(\d+?)([.,]0+)?", text, re.ASCII)
    return found[1] if found and not _THOUSANDS.fullmatch(text) else text


def _label(cell: str, number: int) -> str:
    if _FAILED_FORMULA.fullmatch(cell):
        raise ValueError(f"line {number} has a spreadsheet's error, {cell}, for a label. Mend it")
    plain = unicodedata.normalize("NFKC", cell)
    if found := re.fullmatch(r"\d(?:[.,](\d+))?[eE]\+(\d\d?)", plain, re.ASCII):
        value, power = decimal.Decimal(plain.replace(",", ".")), int(found[2])
        if power >= _MOST_DIGITS_SHOWN and len(found[1] or "") < power:
            raise ValueError(
                f"line {number} has the label {cell}, whose last digits a spreadsheet has dropped, "
                "so that others may look the same. Format the column as text, and save it again"
            )
        if value == int(value):
            return str(int(value))
    return _whole(plain) if _whole(plain).isdigit() else cell


def _refuse_near_twins(lines: Iterable[Line]) -> None:
    """Only their author knows whether cat and Cat, or 7 and 7.0, are one class or two."""
    seen: dict[str, Line] = {}
    for line in lines:
        loose = unicodedata.normalize("NFKC", line.label).casefold().rstrip(".")
        if (number := number_in(line.label)) is not None:
            loose = str(number)
        elif len(line.label) == 1:  # in a table of letters, a and A are meant to differ
            continue
        if (first := seen.setdefault(loose, line)).written != line.written:
            raise ValueError(
                f"lines {first.number} and {line.number} have the labels {first.written!r} and "
                f"{line.written!r}. Spell them alike, or tell them apart by more"
            )


def _text(url: str, encoding: str) -> str:
    if urls.details(url)["size"] > _MOST_BYTES:
        raise ValueError("it is larger than 1 GiB, the most that is read")
    raw = urls.read(url)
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
        line = Line(number, _label(cells[label], number), cells[label], cells)
        for name in itertools.chain(*found.values()) if line.label else ():
            if (first := lines.setdefault(name, line)).written != line.written:
                raise ValueError(
                    f"lines {first.number} and {number} give {name} different labels, "
                    f"{first.written!r} and {line.written!r}"
                )
    _refuse_near_twins(lines.values())
    return lines


def read_labels(url: str, names: Iterable[str], options: Options) -> dict[str, Line]:
    """The line of each file that has a label."""
    try:
        return _lines(_text(url, options.encoding), _Files(names), options)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{url}: {error}.") from None
