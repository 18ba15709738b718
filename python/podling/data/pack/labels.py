"""Reads the table of `--labels`, and finds the files that it names."""

import collections
import decimal
import itertools
import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from podling.data import tables
from podling.data.pack.options import Options
from podling.data.tables import Header, column_key
from podling_host.storage import urls

_FILE_COLUMNS = ("file", "filename", "filepath", "path", "image", "imagename", "imagepath",
                 "imageid", "img", "frame", "name", "id", "folder", "video", "videoid")  # fmt: skip
_LABEL_COLUMNS = ("label", "class", "classname", "category", "target", "labels")
_MOST_BYTES = 1 << 30
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([., '\u2019\u00a0\u202f]\d{3})+", re.ASCII)
_FAILED_FORMULA = re.compile(r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|###+)")
_MOST_DIGITS_SHOWN = 11  # a spreadsheet rounds longer numbers when it saves them


class LabelRow(NamedTuple):
    number: int
    label: str
    written: str  # the label's cell
    cells: dict[str, str]  # by `column_key`


def _normalize(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\u200b", "").strip()


def number_in(label: str) -> int | None:
    is_number = re.fullmatch(r"-?[0-9]+", label) or _THOUSANDS.fullmatch(label)
    return int(re.sub(r"[^-0-9]", "", label)) if is_number else None


def _integer_text(text: str) -> str:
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
    return _integer_text(plain) if _integer_text(plain).isdigit() else cell


def _refuse_near_duplicates(lines: Iterable[LabelRow]) -> None:
    """Only their author knows whether cat and Cat, or 7 and 7.0, are one class or two."""
    seen: dict[str, LabelRow] = {}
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


class _FileIndex:
    """Finds files by any spelling: a path or its end, with or without extension, or a folder."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact: dict[str, list[str]] = collections.defaultdict(list)
        self._loose: dict[str, dict[str, list[str]]] = collections.defaultdict(dict)
        for name in names:
            parts = _normalize(name).split("/")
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
        return {end.casefold() for end in (*ends, _integer_text(stem))}

    def find(self, cell: str) -> dict[str, list[str]]:
        """The paths that it may mean, each with its files."""
        parts = [part for part in cell.replace("\\", "/").split("/") if part not in ("", ".")]
        ends = ["/".join(parts[i:]) for i in range(len(parts))]  # it may begin above the source
        if exact := next((end for end in ends if end in self._exact), None):
            return {exact: self._exact[exact]}
        # The frames of clip.mp4 are often in a folder named clip.
        video = re.sub(r"(?i)\.(mp4|avi|mov|mkv|webm|mpg)$", "", "/".join(parts))
        loose = (
            self._loose.get(it.casefold()) for it in ("/".join(parts), video, _integer_text(cell))
        )
        return next(filter(None, loose), {})


def _header(text: str, files: _FileIndex, options: Options) -> Header:
    if given := [it for it in (options.file_column, options.label_column) if it]:
        return tables.find_header(text, given, fewest=2)
    for delimiter in tables.delimiters(text):
        above: list[tuple[int, str]] = []  # rows of several cells, by their first
        for number, row in itertools.islice(tables.rows(text, delimiter), tables.HEAD_ROWS):
            keys = [column_key(cell) for cell in row]
            if sum(map(bool, keys)) < 2:
                continue
            if set(keys) & {*_FILE_COLUMNS, *_LABEL_COLUMNS}:
                return Header(delimiter, number, keys)
            if len(row) == 2 and files.find(_normalize(row[0])):  # the names are unknown or none
                is_header = len(above) == 1 and not re.search(r"\.\w+$", above[0][1])
                first = above[0][0] if above and not is_header else number
                return Header(delimiter, first, ["file", "label"])
            above.append((number, row[0]))
    raise ValueError(
        "found no header with columns such as file and label. "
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


def _lines(text: str, files: _FileIndex, options: Options) -> dict[str, LabelRow]:
    keys = (header := _header(text, files, options)).keys
    usual_label = next((key for key in _LABEL_COLUMNS if key in keys), "")
    taken = column_key(options.label_column or usual_label)
    file = _column(keys, options.file_column, _FILE_COLUMNS, "--file-column", taken)
    label = _column(keys, options.label_column, _LABEL_COLUMNS, "--label-column", file)
    lines: dict[str, LabelRow] = {}
    for number, record in tables.csv_records(text, header):
        cells = {key: _normalize(cell) for key, cell in record.items()}
        found = files.find(cells[file])
        if len(found) != 1:
            meanings = (
                f"could be {' or '.join(list(found)[:2])}" if found else "is not in the source"
            )
            raise ValueError(f"line {number} names {cells[file]!r}, which {meanings}")
        line = LabelRow(number, _label(cells[label], number), cells[label], cells)
        for name in itertools.chain(*found.values()) if line.label else ():
            if (first := lines.setdefault(name, line)).written != line.written:
                raise ValueError(
                    f"lines {first.number} and {number} give {name} different labels, "
                    f"{first.written!r} and {line.written!r}"
                )
    _refuse_near_duplicates(lines.values())
    return lines


def read_labels(url: str, names: Iterable[str], options: Options) -> dict[str, LabelRow]:
    """The line of each file that has a label."""
    if urls.details(url)["size"] > _MOST_BYTES:
        raise ValueError(f"{url} is larger than 1 GiB, the most that is read of a table.")
    text = tables.read_text(url, options.encoding)
    try:
        return _lines(text, _FileIndex(names), options)
    except ValueError as error:
        raise ValueError(f"{url}: {error}.") from None
