"""Reads text files and tables as people and spreadsheets save them."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from podling_host.storage import urls
from podling_host.storage.defaults import ENCODING

HEAD_ROWS = 30  # enough to get past a title

_DELIMITERS = ",;\t|"

Record = tuple[int, dict[str, Any]]  # a line's number, and its values by `column_key`


class Header(NamedTuple):
    delimiter: str
    line: int  # where the table begins
    keys: list[str]


def read_text(url: urls.Url, encoding: str = ENCODING) -> str:
    """With any line end as a newline. `encoding` is for a file that has no byte-order mark."""
    from charset_normalizer.utils import identify_sig_or_bom

    raw = urls.read(url)
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError(
            f"{url}: this is a workbook or an archive; save or unpack it as plain text or CSV"
        )
    if raw.startswith((b"%PDF-", b"{\\rtf")):
        raise ValueError(f"{url}: this is a formatted document; save it as plain text")
    encoding = identify_sig_or_bom(raw)[0] or encoding
    try:
        text = raw.decode(encoding)
    except LookupError:
        raise ValueError(f"{url}: --encoding {encoding} is unknown") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{url}: line {line} is not {encoding} text; give --encoding, such as cp1252"
        ) from None
    if "\0" in text:
        raise ValueError(f"{url}: remove its NULs, or give --encoding, such as utf-16-le")
    # Files that were joined keep their byte-order marks, and DOS ends a file with Ctrl-Z.
    text = re.sub(r"\r+\n|\r", "\n", text.replace("\ufeff", "")).rstrip("\x1a")
    if not text.strip():
        raise ValueError(f"{url}: the file is empty")
    return text


def column_key(name: str) -> str:
    """`File Name` and `file_name` are one column."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", name).casefold())


def rows(
    text: str, delimiter: str, first: int = 1, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The rows from line `first` on that are not empty, each with the line that it begins on."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines, number = itertools.islice(io.StringIO(text), first - 1, None), first
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"line {number} has a stray or unclosed quote ({error}); write a quote in a text twice"
        ) from None


def delimiters(text: str) -> list[str]:
    """First those that split the most rows. Prose holds enough commas to mislead `csv.Sniffer`."""
    heads = {it: itertools.islice(rows(text, it), HEAD_ROWS) for it in _DELIMITERS}
    return sorted(heads, key=lambda it: -sum(len(cells) > 1 for _, cells in heads[it]))


def find_header(text: str, columns: Sequence[str], fewest: int = 1) -> Header:
    """The first row that names these columns, and `fewest` in all, which a title does not."""
    wanted = set(map(column_key, columns))
    for delimiter in delimiters(text):
        for number, cells in rows(text, delimiter):
            keys = [column_key(cell) for cell in cells]
            if wanted <= set(keys) and sum(map(bool, cells)) >= fewest:
                return Header(delimiter, number, keys)
    first = text.strip().partition("\n")[0][:60]
    raise ValueError(
        f"no header has the columns {' and '.join(map(repr, columns))} (the file begins with "
        f"{first!r}); add one, or name the columns that it has"
    )


def csv_records(text: str, header: Header, strict: bool = False) -> Iterator[Record]:
    """`strict` suits prose, where a stray quote or delimiter would move text to another cell."""
    delimiter, first, keys = header
    width = len(keys)
    for number, cells in rows(text, delimiter, first, strict):
        if list(map(column_key, cells)) == keys:  # the header, which joined tables repeat
            if strict:  # a last column with no name would take what spills over
                width = max(i for i, cell in enumerate(cells) if cell) + 1
            continue
        if any(cells[width:]):
            raise ValueError(
                f"line {number} has more fields than the header; "
                f"put text that holds {delimiter!r} in double quotes"
            )
        yield number, dict(itertools.zip_longest(keys, cells[: len(keys)], fillvalue=""))


def _json_records(text: str) -> Iterator[Record]:
    if text.lstrip().startswith("["):
        raise ValueError("this is one JSON array; write JSON Lines, with one object on each line")
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        try:
            record = json.loads(line.strip() or "{}")
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not one JSON object: {error.msg}") from None
        if not isinstance(record, dict):
            raise ValueError(f"line {number} is not one JSON object")
        if line.strip():
            yield number, {column_key(key): value for key, value in record.items()}


def _value(record: Record, column: str) -> str:
    number, values = record
    value = values.get(column_key(column))
    if isinstance(value, list | dict):
        raise ValueError(f"line {number}: {column!r} must be a single value, not a list or object")
    # Python writes a missing number to JSON as NaN, the only value that differs from itself.
    if value is None or value != value or not str(value).strip():
        raise ValueError(f"line {number} has no {column!r}; fill it in or remove the line")
    return value.strip() if isinstance(value, str) else json.dumps(value)


def read_table(
    url: urls.Url, columns: Sequence[str], encoding: str = ENCODING
) -> list[tuple[int, list[str]]]:
    """Each row's line number and its text in these columns, from CSV or JSON Lines."""
    text = read_text(url, encoding)
    try:
        if str(url).lower().endswith(".jsonl") or re.match(r"\s*(\[\s*)?\{", text):
            records = _json_records(text)
        else:
            header = find_header(text, columns)
            if twice := [it for it in columns if header.keys.count(column_key(it)) > 1]:
                raise ValueError(f"the header has more than one column {twice[0]!r}; rename one")
            records = csv_records(text, header, strict=True)
        return [(record[0], [_value(record, it) for it in columns]) for record in records]
    except ValueError as error:
        raise ValueError(f"{url}: {error}") from None
