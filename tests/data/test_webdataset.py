import io
import os
import pickle
import tarfile

import numpy as np
import pytest
from PIL import Image

from podling.data import ShardedDataset, decoding, write_index
from podling_host.storage import urls
from support.shards import picture, tar_of, write_files


@pytest.fixture
def foreign(tmp_path):
    """Shards of 4, 4 and 2 samples, by WebDataset's own writer."""
    import webdataset

    (tmp_path / "wds").mkdir()
    with webdataset.ShardWriter(f"{tmp_path}/wds/part-%03d.tar", maxcount=4, verbose=0) as writer:
        for i in range(10):
            writer.write({"__key__": f"é/{i}", "png": picture(i), "cls": i % 2, "json": {"i": i}})
    return tmp_path / "wds"


def shades(data):
    return sorted((int(image[0, 0, 0]), label) for image, label in data)


EXPECTED = [(i, i % 2) for i in range(10)]


def test_every_way_to_name_shards(foreign):
    paths = sorted(foreign.iterdir())
    for url in (foreign, f"{foreign}/part-{{000..002}}.tar", f"{foreign}/part-*.tar", paths):
        assert shades(ShardedDataset(url)) == EXPECTED
    first = next(
        iter(ShardedDataset(paths[2], shuffle=False, fields=("__key__", "json", "jpg;png")))
    )
    assert first[:2] == ("é/8", {"i": 8})
    assert next(iter(ShardedDataset(paths[0], shuffle=False, decode=False))) == (picture(0), 0)
    with pytest.raises(ValueError, match="has no field 'txt', only cls, json, png"):
        list(ShardedDataset(foreign, fields=["image", "txt"]))
    with pytest.raises(FileNotFoundError, match=r"part-003\.tar"):
        ShardedDataset(f"{foreign}/part-{{000..003}}.tar")
    with pytest.raises(ValueError, match="at most 1,000,000 shards"):
        ShardedDataset(f"{foreign}/part-{{0..99999999999}}.tar")


def test_in_a_bucket_they_are_counted_once_or_indexed(foreign, bucket, tmp_path):
    for path in foreign.iterdir():
        urls.upload(path, f"{bucket.url}/wds/{path.name}")
    pattern = f"{bucket.url}/wds/part-{{000..002}}.tar"
    parts = [ShardedDataset(pattern, rank=rank, world_size=2) for rank in (0, 1)]
    assert (
        shades([*parts[0], *parts[1]]) == shades(ShardedDataset(f"{bucket.url}/wds/*")) == EXPECTED
    )
    assert sum(name.endswith(".tar") for name in bucket.downloads()) == 3

    write_index(pattern)
    bucket.requests.clear()
    for url in (pattern, f"{bucket.url}/wds"):
        data = ShardedDataset(url, cache_dir=tmp_path / "another host")
        assert data.num_samples == 10
    assert set(bucket.downloads()) == {"wds/index.json"}
    assert shades(data) == EXPECTED
    assert shades(ShardedDataset(f"{bucket.address}/{bucket.name}/wds")) == EXPECTED


def test_gzipped_shards_and_what_archivers_add(tmp_path):
    members = {"./.DS_Store": b"", "./._a.JPG": b"fork", "./README": b"", "__meta__/a.json": b"{"}
    members |= {"./a.JPG": picture(kind="JPEG"), "./a.cls": b"4\n"}
    write_files(tmp_path, {"a.tar.gz": tar_of(members, "w:gz")})
    ((image, label),) = ShardedDataset(tmp_path / "a.tar.gz")
    assert (image.shape, label) == ((3, 6, 8), 4)


def test_members_are_never_unpacked(tmp_path, cache_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["../../escape.txt", f"{tmp_path}/absolute.txt"]
    write_files(tmp_path, {"in/a.tgz": tar_of(dict.fromkeys(names, b"text"), "w:gz")})
    assert list(ShardedDataset(tmp_path / "in")) == ["text", "text"]
    assert sorted(os.listdir(tmp_path)) == ["cache", "in"]
    assert not list(tmp_path.parent.glob("escape*"))
    assert all(path.is_file() and "txt" not in path.name for path in cache_folder.iterdir())

    link = tarfile.TarInfo("a.txt")
    link.type, link.linkname = tarfile.SYMTYPE, "../elsewhere.txt"
    with tarfile.open(tmp_path / "link.tar", "w") as archive:
        archive.addfile(link)
    with pytest.raises(ValueError, match=r"link\.tar .*a\.txt is a link"):
        ShardedDataset(tmp_path / "link.tar")


class Marker:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_loading_runs_no_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    payload, array, postscript = pickle.dumps(Marker()), io.BytesIO(), io.BytesIO()
    np.save(array, np.array([Marker()]), allow_pickle=True)
    Image.new("RGB", (2, 2)).save(postscript, "EPS")
    members = {f"a.{kind}": payload for kind in ("pyd", "pkl", "pickle", "pth")}
    members |= {"a.npy": array.getvalue(), "a.jpg": postscript.getvalue()}
    write_files(tmp_path, {"a.tar": tar_of(members)})
    assert list(ShardedDataset("a.tar", fields=("pyd", "pkl", "pickle", "pth"))) == [(payload,) * 4]
    with pytest.raises(ValueError, match=r"a\.npy in .*a\.tar is not a readable \.npy file"):
        list(ShardedDataset("a.tar", fields="npy"))
    with pytest.raises(ValueError, match=r"a\.jpg in .*a\.tar is not a readable image \(unknown"):
        list(ShardedDataset("a.tar", fields="jpg"))
    with pytest.raises(ValueError, match="runs no commands"):
        ShardedDataset("pipe:mkdir unpickled")
    assert not os.path.exists("unpickled")


@pytest.mark.parametrize("damage", ["empty", "in a member", "between members", "header"])
def test_a_damaged_shard_is_named(tmp_path, damage):
    whole = tar_of({f"{i}.txt": b"x" * 512 for i in range(4)})
    damaged = {
        "empty": b"",
        "in a member": whole[:1700],
        "between members": whole[:2048],
        "header": whole[:2048] + b"?" + whole[2049:],
    }
    write_files(tmp_path, {"a.tar": damaged[damage]})
    with pytest.raises(ValueError, match=r"a\.tar is not a readable shard"):
        ShardedDataset(tmp_path / "a.tar")


def test_a_cut_image_is_named(tmp_path):
    write_files(tmp_path, {"a.tar": tar_of({"cat.jpg": picture(size=(99, 99), kind="JPEG")[:-60]})})
    with pytest.raises(ValueError, match=r"cat\.jpg in .*a\.tar is not a readable image"):
        list(ShardedDataset(tmp_path / "a.tar"))


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0, "comment": "c"}])
def test_jpegs_have_the_pixels_that_pillow_opens(mode, options):
    noise = np.random.default_rng(0).integers(0, 256, (37, 53, 3), np.uint8)
    Image.fromarray(noise).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    content = file.getvalue()
    assert np.array_equal(decoding.open_image(content), Image.open(file).convert("RGB"))
    for end in (1, 20, 170, len(content) // 2, len(content) - 60):
        with pytest.raises(ValueError, match="it is not a readable image"):
            decoding.decode("jpg", content[:end], "it")
