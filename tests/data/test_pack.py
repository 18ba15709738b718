import errno
import hashlib
import io
import json
import math
import os
import shutil
import sys
import unicodedata
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from podling.data import ShardedDataset, write_index
from podling.data.pack.options import Options
from podling.data.pack.writer import pack
from podling_host.storage import urls
from support.shards import picture, write_files

SAMPLE = Path(__file__).parent / "pack-v1"


def contents(url, split=None):
    data = ShardedDataset(url, split, fields=("__key__", "cls"))
    return {key: data.classes[label] for key, label in data}


def packed(tmp_path, files, **options):
    pack(write_files(tmp_path / "source", files), tmp_path / "pack", Options(**options))
    return tmp_path / "pack"


def test_the_sample_of_version_1_opens_and_keeps_its_order():
    data = ShardedDataset(SAMPLE, seed=1)
    assert (data.classes, data.splits) == (["Hund", "kätzchen"], ("train", "test"))
    assert [(int(image[0, 0, 0]), label) for image, label in data] == [
        (5, 1),
        (2, 0),
        (1, 1),
        (4, 0),
        (0, 0),
        (7, 1),
    ]
    state = {
        "version": 1,
        "epoch": 3,
        "consumed": "[[1, 2]]",
        "shards": "1dc8681636d74558da4726c1a1de16f971b7da16",
        "seed": 1,
        "shuffle_shards": 4,
    }
    data.load_state_dict(state)
    assert [int(image[0, 0, 0]) for image, _ in data] == [0, 7, 4, 2]
    assert len(ShardedDataset(SAMPLE, "test")) == 2


def test_an_index_that_cannot_be_read_says_why(tmp_path):
    index = shutil.copytree(SAMPLE, tmp_path / "pack") / "index.json"
    text = index.read_text()
    for changed, message in [
        (text.replace('"version": 1', '"version": 2'), "format version 2.*Upgrade Podling"),
        (text[:100], "index.json is corrupt"),
        (text.replace("train-000000", "../train-000000"), "lies outside its folder"),
    ]:
        index.write_text(changed)
        with pytest.raises(ValueError, match=message):
            ShardedDataset(index.parent)


def test_the_command_packs_an_untidy_folder(tmp_path, bucket, monkeypatch, capsys):
    from podling_cli.main import main

    jpeg, cat = picture(kind="JPEG"), unicodedata.normalize("NFD", "kätzchen")
    files = {"Hund/a.JPG": jpeg, "Hund/a.png": picture(), f"{cat}/猫 v1.2.Jpeg": jpeg}
    clutter = [".DS_Store", "Hund/._a.JPG", "Hund/Thumbs.db", "__MACOSX/a.jpg", "Hund/plan.gdoc"]
    source = write_files(tmp_path / "My Drive", files | dict.fromkeys(clutter, b"clutter"))
    (source / "shortcut").symlink_to(write_files(tmp_path / "shared", {"b.png": picture()}))
    (source / "Hund" / "loop").symlink_to(source)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["podling", "pack", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, "".join(capsys.readouterr())

    status, output = run(source, f"{bucket.url}/pets")
    assert status == 0
    assert "train: 4 samples in 1 shard(s)" in output
    assert "Leaving out other kinds of file (1 .gdoc)" in output
    found = contents(f"{bucket.url}/pets")
    assert sorted(found.values()) == ["Hund", "Hund", "kätzchen", "shortcut"]
    assert found["kätzchen/猫 v1_2"] == "kätzchen"
    assert run(source, "gs://absent/pets")[0] == 2
    assert run(source, tmp_path / "x", "--resize", "big")[1].startswith(
        "podling: --resize: expected"
    )


def test_other_tools_read_a_pack(tmp_path):
    import webdataset

    files = {f"{i % 2}/{i}.v2.png": picture(i) for i in range(5)}
    dest = packed(tmp_path, files)
    samples = webdataset.WebDataset(f"{dest}/train-000000.tar", shardshuffle=False).decode()
    assert sorted((it["png"], it["cls"]) for it in samples) == sorted(
        (picture(i), i % 2) for i in range(5)
    )
    (entry,) = json.loads((dest / "index.json").read_text())["splits"]["train"]
    assert entry["sha256"] == hashlib.sha256((dest / entry["name"]).read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("{kind}/{kind}{video}/{frame}.png", {}),
        ("{kind}/{kind}{video}_{frame:04d}.png", {}),
        ("{kind}/{frame}-{kind}{video}.png", {"labels": "source/labels.csv", "video": "Take"}),
    ],
)
def test_no_video_is_in_both_splits(tmp_path, monkeypatch, pattern, options):
    monkeypatch.chdir(tmp_path)
    frames = [(kind, video, frame) for kind in "ab" for video in range(5) for frame in range(3)]
    names = {pattern.format(kind=k, video=v, frame=f): f"{k},{k}{v}" for k, v, f in frames}
    table = "file,label,take\n" + "".join(f"{name},{rest}\n" for name, rest in names.items())
    files = dict.fromkeys(names, picture()) | {"labels.csv": table.encode()}
    dest = packed(tmp_path, files, test_fraction=0.4, **options)
    train, test = (contents(dest, split) for split in ("train", "test"))
    assert (len(train), sorted(test.values())) == (18, ["a"] * 6 + ["b"] * 6)
    assert not {names[f"{key}.png"] for key in train} & {names[f"{key}.png"] for key in test}


def test_folders_of_splits_are_kept_and_a_class_named_train_is_not_one(tmp_path):
    names = ["Train/a/1.png", "Train/b/2.png", "valid/b/3.png"]
    dest = packed(tmp_path / "1", dict.fromkeys(names, picture()))
    assert contents(dest, "val") == {"valid/b/3": "b"}
    dest = packed(tmp_path / "2", dict.fromkeys(["train/1.png", "car/2.png"], picture()))
    assert contents(dest) == {"train/1": "train", "car/2": "car"}


@pytest.mark.parametrize(
    "table",
    [
        "file,label\nv/007.PNG,chât\nw/é.png,dog\n".encode(),
        "\ufeffsep=;\r\nMy frames;\r\n;\r\nClass ;File Name\r\n"
        "chât;v\\007.PNG\r\ndog;é.png\r\n;\r\n".encode(),
        "id\tlabel\n7\tchât\ne\u0301\tdog\n".encode("utf-16"),
        '"C:\\data\\v\\007.PNG", "chât"\r./w/é.png, dog'.encode(),
        "Datei,Art\nv.mp4,chât\nw,dog\n".encode(),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, table):
    files = {"v/007.PNG": picture(), "w/é.png": picture(), "labels.CSV": table}
    dest = packed(tmp_path, files, labels=f"{tmp_path}/source/labels.CSV")
    assert contents(dest) == {"v/007": "chât", "w/é": "dog"}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"file,label\nv/1.png,a\n", "no label to 1 file.*w/1.png.*--skip-unlabelled"),
        (b"file,label\n1.png,a\n", "line 2 names '1.png', which could be v/1.png or w/1.png"),
        (b"file,label\nv,a\nx/1.png,b\n", "line 3 names 'x/1.png', which is not in the source"),
        (b"x/1.png,b\ny/1.png,b\nv,a\nw,a\n", "line 1 names 'x/1.png'"),
        (b"file,label\nv,a\nw,a\nv/1.png,b\n", "lines 2 and 4 give v/1.png different labels"),
        (b"file,label\nv,cat\nw,Cat\n", "lines 2 and 3 have the labels 'cat' and 'Cat'"),
        (b"file,label\nv,250\nw,250.0\n", "lines 2 and 3 have the labels '250' and '250.0'"),
        (b"file,label\nv,007\nw,7\n", "lines 2 and 3 have the labels '007' and '7'"),
        (b'file,label\nv,1000\nw,"1,000"\n', "the labels '1000' and '1,000'"),
        ("file,label\nv,2\nw,²\n".encode(), "the labels '2' and '²'"),
        (b"file,label\nv,1.23457E+11\nw,1.23457E+11\n", "line 2 .* last digits .* dropped"),
        (b'file,label\nv,a\n"1,000",b\n', "line 3 names '1,000', which is not in the source"),
        (b"file,label\nv,#N/A\nw,#N/A\n", "line 2 has a spreadsheet's error"),
        (b"file,video\nv,1\nw,2\n", "Choose one with --label-column"),
        (b"file,age,sex\nv,1,f\n", "Choose one with --label-column"),
        (b"file,label\nv,ch\xe2t\n", "line 2 is not utf-8.*--encoding"),
        (b"PK\x03\x04", "workbook"),
    ],
)
def test_a_table_that_is_wrong_says_where(tmp_path, table, message):
    files = {"v/1.png": picture(), "w/1.png": picture(), "l.csv": table}
    with pytest.raises(ValueError, match=message):
        packed(tmp_path, files, labels=f"{tmp_path}/source/l.csv")
    assert not (tmp_path / "pack").exists()


def test_a_title_that_names_the_chosen_column_is_no_header(tmp_path):
    files = {"v/1.png": picture(), "l.csv": "Art\n\nfile|Art|age\nv|chât|3\n".encode("utf-32")}
    dest = packed(tmp_path, files, labels=f"{tmp_path}/source/l.csv", label_column="art")
    assert contents(dest) == {"v/1": "chât"}


def test_numbers_in_a_table_keep_their_order_and_other_files_their_bytes(tmp_path):
    table = b"name,target,split\na,1.0E+01,train\nb,2.0,train\nc,2.0,Test\n"
    files = {"a.wav": b"A", "b.wav": b"B", "c.wav": b"C", "l.csv": table}
    dest = packed(tmp_path, files, labels=f"{tmp_path}/source/l.csv")
    assert sorted(ShardedDataset(dest)) == [(b"A", 1), (b"B", 0)]
    assert list(ShardedDataset(dest, "test")) == [(b"C", 0)]


@pytest.mark.parametrize("mark", ",. ")
def test_thousands_are_not_decimals(tmp_path, mark):
    labels = ["1", "20", "999", f"1{mark}000", f"1{mark}001", f"20{mark}000"]
    table = "file;label\n" + "".join(f"{i};{label}\n" for i, label in enumerate(labels))
    files = {f"{i}.txt": b"%d" % i for i in range(6)} | {"l.csv": table.encode()}
    data = ShardedDataset(packed(tmp_path, files, labels=f"{tmp_path}/source/l.csv"))
    assert (data.classes, sorted(data)) == (labels, [(str(i), i) for i in range(6)])


@pytest.mark.parametrize(
    ("resize", "shapes"),
    [
        ("20", [(6, 8), (20, 30), (30, 20)]),
        ("16x12", [(12, 16)] * 3),
        (None, [(6, 8), (160, 240), (240, 160)]),
    ],
)
def test_images_are_upright_and_resized(tmp_path, resize, shapes):
    exif, deep = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6  # turned a quarter
    Image.fromarray(np.full((160, 240), 100 << 8, np.uint16)).save(deep, "PNG")
    files = {"a.jpg": picture(100, (240, 160), "JPEG", exif=exif), "b.png": deep.getvalue()}
    images = list(ShardedDataset(packed(tmp_path, files | {"c.png": picture(100)}, resize=resize)))
    assert sorted(tuple(image.shape[1:]) for image in images) == shapes
    assert all(abs(int(image[0, 2, 2]) - 100) <= 2 for image in images)


def test_a_corrupt_image_is_named(tmp_path, capsys):
    files = {f"a/{i}.png": picture(i) for i in range(4)}
    files["a/bad.jpg"] = picture(size=(99, 99), kind="JPEG")[:-60]
    with pytest.raises(ValueError, match=r"a/bad\.jpg is not a readable image.*--skip-corrupt"):
        packed(tmp_path, files)
    assert len(contents(packed(tmp_path, {}, skip_corrupt=True))) == 4
    assert "bad.jpg" in capsys.readouterr().err
    assert json.loads((tmp_path / "pack/index.json").read_text())["skipped"] == ["a/bad.jpg"]


def test_an_interrupted_pack_goes_on_where_it_stopped(tmp_path, bucket):
    source = write_files(tmp_path / "source", {f"{i % 2}/{i}.png": picture(i) for i in range(16)})
    dest, options = f"{bucket.url}/pack", Options(shard_size=4000)
    bucket.fail(503, math.inf, "POST", r"00000[4-9]\.tar")
    with pytest.raises(OSError, match=rf"{dest}/train-000004\.tar: gave up"):
        pack(source, dest, options)
    with pytest.raises(ValueError, match="only partly packed"):
        ShardedDataset(dest)
    bucket.heal()
    bucket.requests.clear()
    pack(source, dest, options)
    uploads = [
        line for line in bucket.requests if line.startswith("POST") and line.endswith(".tar")
    ]
    assert sorted(line[-5] for line in uploads) == list("4567")
    pack(source, tmp_path / "at once", options)
    assert {name: urls.read(f"{dest}/{name}") for name in urls.children(dest)} == {
        path.name: path.read_bytes() for path in (tmp_path / "at once").iterdir()
    }


def test_another_dataset_is_replaced_only_on_request(tmp_path):
    dest = packed(tmp_path, {f"a/{i}.png": picture(i) for i in range(6)}, shard_size=2000)
    write_files(dest, {"notes.txt": b"mine"})
    with pytest.raises(ValueError, match=r"already holds a dataset.*--overwrite"):
        packed(tmp_path, {})
    assert len(contents(dest)) == len(contents(packed(tmp_path, {}, overwrite=True))) == 6
    names = ["index.json", "notes.txt", "train-000000.tar", "train-000000.tar.json"]
    assert sorted(path.name for path in dest.iterdir()) == names


@pytest.mark.parametrize("fails_at", [None, "index.json", "train-000001.tar"])
def test_overwriting_keeps_no_old_shard(tmp_path, monkeypatch, fails_at):
    def source_of(text):
        source = write_files(tmp_path / "source", {f"{i}.txt": text for i in range(4)})
        for path in source.iterdir():
            os.utime(path, (1e9, 1e9))
        return source

    def failing(function):
        def call(url, *arguments):
            if url == f"{dest}/{fails_at}":
                raise OSError("the disk has gone")
            return function(url, *arguments)

        return call

    dest = tmp_path / "pack"
    pack(source_of(b"old"), dest, Options(shard_size=2000))
    failure = pytest.raises(OSError, match="has gone") if fails_at else nullcontext()
    with monkeypatch.context() as patch, failure:
        patch.setattr(urls, "write", failing(urls.write))
        patch.setattr(urls, "remove", failing(urls.remove))
        pack(source_of(b"new"), dest, Options(shard_size=2000, overwrite=True))
    if fails_at:
        pack(tmp_path / "source", dest, Options(shard_size=2000))
    assert list(ShardedDataset(dest)) == ["new"] * 4


def test_splits_are_not_mixed_without_an_index(tmp_path):
    dest = shutil.copytree(SAMPLE, tmp_path / "pack")
    for url in (f"{dest}/*.tar", [dest]):
        with pytest.raises(ValueError, match=r"several splits, such as .*test-0.* and .*train-0"):
            ShardedDataset(url)
    (dest / "index.json").unlink()
    with pytest.raises(ValueError, match=r"has lost its index\.json"):
        ShardedDataset(dest)
    for table in dest.glob("*.json"):
        table.unlink()
    for read in (ShardedDataset, write_index):
        with pytest.raises(ValueError, match="several splits"):
            read(dest)
    assert ShardedDataset(f"{dest}/train-*.tar").num_samples == 6
    assert ShardedDataset(f"{dest}/{{train,test}}-*.tar").num_samples == 8


def test_a_drive_that_stumbles_is_read_again_and_progress_shows(tmp_path, monkeypatch, capsys):
    from fsspec.implementations.local import LocalFileSystem

    faults, cat_file = [OSError(errno.EIO, "Input/output error")] * 2, LocalFileSystem.cat_file

    def stumble(self, path, **options):
        if faults and path.endswith(".png"):
            raise faults.pop()
        return cat_file(self, path, **options)

    monkeypatch.setattr(LocalFileSystem, "cat_file", stumble)
    monkeypatch.setattr(urls, "PAUSES", (0, 0))
    monkeypatch.setattr("podling.data.pack.progress.LINE_SECONDS", 0)
    assert contents(packed(tmp_path, {"a/1.png": picture()})) == {"a/1": "a"}
    assert not faults
    assert "(100%)" in capsys.readouterr().err
