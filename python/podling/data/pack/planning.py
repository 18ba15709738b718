"""Decides which files are packed, with which labels, and in which split."""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterable

from podling.data.cache import key_of
from podling.data.catalog import version_of
from podling.data.decoding import extension_of, is_image
from podling.data.layout import SPLITS
from podling.data.listing import list_files
from podling.data.pack.labels import LabelRow, number_in, read_labels
from podling.data.pack.options import Options
from podling.data.pack.progress import log
from podling.data.tables import column_key
from podling_host.base.sizes import decimal_size
from podling_host.storage.urls import normalize

MOST_FILE_BYTES = 10**9

_VIDEO_COLUMNS = ("video", "videoid", "videoname", "clip", "group")


@dataclasses.dataclass(slots=True)
class File:
    name: str  # its path within the source
    size: int
    version: str
    inner: str  # that path below the folders of its split and class
    split: str = "train"
    label: str | None = None
    line: LabelRow | None = None


def _extension(name: str) -> str:
    return extension_of(name) if "." in name.rpartition("/")[2] else ""


def _chosen(names: list[str], options: Options) -> list[str]:
    if options.extensions:
        wanted = {it.strip(" .*").lower() for it in options.extensions.split(",")}
    else:
        wanted = {_extension(name) for name in names if is_image(name)}
    if not wanted:
        nested = [name for name in names if "/" in name]
        wanted = {_extension(name) for name in nested or names}
    left = collections.Counter(_extension(it) for it in names if _extension(it) not in wanted)
    if left:
        kinds = ", ".join(f"{count:,} .{kind}".rstrip(".") for kind, count in left.most_common(6))
        log(f"Leaving out other kinds of file ({kinds}); --extensions chooses the kinds.")
    return [name for name in names if _extension(name) in wanted]


def _take_split_folders(files: list[File]) -> None:
    tops = {file.inner.partition("/")[0].lower() for file in files}
    # Beside `car` and `boat`, `train` is a class.
    if tops <= set(SPLITS) and "train" in {SPLITS[top] for top in tops}:
        for file in files:
            top, _, file.inner = file.inner.partition("/")
            file.split = SPLITS[top.lower()]


def _label_by_folder(files: list[File]) -> None:
    if not any("/" in file.inner for file in files):
        return
    for file in files:
        if "/" not in file.inner:
            raise ValueError(
                f"{file.name} is in no class's folder. Move it into one, or give --labels."
            )
        folder, _, file.inner = file.inner.partition("/")
        file.label = unicodedata.normalize("NFC", folder)


def _label_by_table(files: list[File], url: str, options: Options) -> list[File]:
    lines = read_labels(url, [file.name for file in files], options)
    if missing := [file.name for file in files if file.name not in lines]:
        problem = f"{url} gives no label to {len(missing):,} file(s), such as {missing[0]}."
        if not options.skip_unlabelled or not lines:
            raise ValueError(f"{problem} Add them, or give --skip-unlabelled.")
        log(f"{problem} Leaving them out.")
    labelled = [file for file in files if file.name in lines]
    for file in labelled:
        file.line = lines[file.name]
        file.label = file.line.label
        if (split := file.line.cells.get("split")) is not None:
            if split.lower() not in SPLITS:
                raise ValueError(
                    f"{url}: the split on line {file.line.number} is {split!r}, but must be "
                    "train, val or test."
                )
            file.split = SPLITS[split.lower()]
    return labelled


def _by_folder(file: File) -> str:
    return file.inner.rpartition("/")[0] or file.name


def _by_name(file: File) -> str:
    """clip7_0042.jpg is a frame of clip7_."""
    return re.sub(r"\d+(?=\D*$)", "", file.inner.rpartition(".")[0] or file.inner)


def _videos(files: list[File], video: str | None) -> tuple[list[str], str]:
    """Each file's video, and in words how it was told."""
    columns = files[0].line.cells if files[0].line else {}
    if video is None:
        video = next((column for column in _VIDEO_COLUMNS if column in columns), None)
    if video is None:
        folders, names = ({rule(file) for file in files} for rule in (_by_folder, _by_name))
        classes = len({file.label for file in files})
        nested = any("/" in file.inner for file in files) and len(folders) > (
            classes if columns else 1
        )
        video = "folder" if nested else "name" if classes < len(names) <= len(files) / 2 else "file"
    rules: dict[str, tuple[Callable[[File], str], str]] = {
        "folder": (_by_folder, "each folder is a video"),
        "name": (_by_name, "names that differ only in their last number are one video"),
        "file": (lambda file: file.name, "each file stands alone"),
    }
    if video in rules:
        return [rules[video][0](file) for file in files], rules[video][1]
    if (column := column_key(video)) not in columns:
        raise ValueError(
            f"--video: expected folder, name, file or a column of --labels, but got {video!r}."
        )
    videos = [(file.line and file.line.cells[column]) or file.name for file in files]
    return videos, f"the column {video} names the videos"


def _hold_out(files: list[File], options: Options) -> None:
    """About that share of each class, in whole videos."""
    if any(file.split == "test" for file in files):
        raise ValueError("the source has a test split already. Leave out --test-fraction.")
    files = [file for file in files if file.split == "train"]
    names, rule = _videos(files, options.video)
    videos, by_class = collections.defaultdict(list), collections.defaultdict(list)
    for name, file in zip(names, files, strict=True):
        videos[name].append(file)
    for name in sorted(videos, key=lambda name: key_of(options.seed, "split", name)):
        labels = collections.Counter(file.label for file in videos[name])
        by_class[labels.most_common(1)[0][0]].append(videos[name])
    held_out = 0
    for members in by_class.values():
        wanted, taken = options.test_fraction * sum(map(len, members)), 0
        for frames in members[:-1]:
            if taken == 0 or abs(taken + len(frames) - wanted) < abs(taken - wanted):
                taken, held_out = taken + len(frames), held_out + 1
                for file in frames:
                    file.split = "test"
    if not held_out:
        raise ValueError(
            f"--test-fraction: no class has two videos, if {rule}. Choose otherwise with --video."
        )
    log(f"Testing on {held_out:,} of {len(videos):,} videos: {rule} (see --video).")
    tested = {file.label for file in files if file.split == "test"}
    if untested := {file.label for file in files} - tested:
        log(f"Too few videos to test on: {', '.join(sorted(map(str, untested))[:10])}.")


def classes_of(files: Iterable[File], options: Options) -> list[str] | None:
    """Folders are in ImageFolder's order. A table's numbers are in theirs."""
    labels = {file.label for file in files if file.label is not None}
    if options.labels and all(number_in(label) is not None for label in labels):
        return sorted(labels, key=lambda label: (number_in(label), label)) or None
    return sorted(labels) or None


def plan(source: str, dest: str, options: Options) -> list[File]:
    listing = list_files(source)
    table = normalize(options.labels) if options.labels else None
    urls = {name: f"{source}/{name}" for name in listing}
    names = [name for name, url in urls.items() if url != table and not url.startswith(f"{dest}/")]
    if not table and (
        found := next((it for it in names if re.fullmatch(r"(?i)[^/]*\.csv", it)), "")
    ):
        log(f"If {found} holds the labels, give --labels {urls[found]}.")
    files = [
        File(name, listing[name]["size"], version_of(name, listing[name]), name)
        for name in _chosen(names, options)
    ]
    if not files:
        raise ValueError(f"{source} holds no files to pack.")
    if (largest := max(files, key=lambda file: file.size)).size > MOST_FILE_BYTES:
        raise ValueError(
            f"{urls[largest.name]} has {decimal_size(largest.size)}, but a sample may have at most "
            f"{decimal_size(MOST_FILE_BYTES)}. Cut it into frames or clips."
        )
    _take_split_folders(files)
    if table:
        files = _label_by_table(files, table, options)
    else:
        _label_by_folder(files)
    if options.test_fraction:
        _hold_out(files, options)
    return files
