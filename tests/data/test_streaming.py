import errno
import itertools
import math
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from podling.data import RemoteFolder, ShardedDataset
from podling.data.cache import Cache, key_of
from podling.data.pack.options import Options
from podling.data.pack.writer import pack
from podling_host.storage import urls
from support.shards import pack_numbers, picture, size_of, write_files

pytestmark = pytest.mark.long


@pytest.fixture
def url(bucket, tmp_path):
    """Twelve shards of five samples."""
    return pack_numbers(tmp_path / "source", f"{bucket.url}/pack", 60, per_shard=5, padding=4000)


def fetched(bucket):
    names = [name for name in bucket.downloads() if name.endswith(".tar")]
    bucket.requests.clear()
    return names


def test_a_rank_downloads_its_share_and_not_what_it_skips(bucket, url, tmp_path):
    def host(rank, disk):
        return ShardedDataset(
            url, rank=rank, world_size=5, shuffle_shards=1, cache_dir=tmp_path / disk
        )

    for rank in range(5):
        assert len(list(host(rank, f"disk{rank}"))) == 12
        names = fetched(bucket)
        assert len(names) == len(set(names)) <= 4  # its share is 2.4 shards
    data = host(0, "disk0")
    samples = list(itertools.islice(data, 11))
    assert fetched(bucket) == []
    resumed = host(0, "new disk")
    resumed.load_state_dict(data.state_dict())
    assert samples + list(resumed) == list(host(0, "disk0"))
    assert len(fetched(bucket)) == 1


def test_workers_share_downloads_within_the_bound(bucket, url, cache_folder):
    data = ShardedDataset(url, batch_size=1, shuffle_shards=2, cache_size=300_000)
    seen = []
    for numbers, _ in DataLoader(data, num_workers=2):
        seen += numbers.tolist()
        assert size_of(cache_folder) <= 300_000
    assert sorted(seen) == list(range(60))
    assert 12 <= len(fetched(bucket)) <= 24  # a starved worker may fall behind the other
    with pytest.raises(ValueError, match=r"need a cache of .*Raise cache_size"):
        iter(ShardedDataset(url, cache_size=100_000))


def _hammer(cache, seed):
    chance = random.Random(seed)
    for _ in range(60):
        number = chance.randrange(20)
        content = bytes([number]) * (10_000 + 1000 * number)

        def fill(path, content=content):
            Path(path).write_bytes(content)
            with cache._ledger():  # nothing is removed or renamed meanwhile
                assert size_of(cache.folder) <= cache.size

        assert cache.read(key_of(number), len(content), fill, "entry") == content


def in_a_child(work):
    if child := os.fork():
        return child
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def test_the_bound_holds_across_processes_and_after_a_kill(cache_folder):
    cache = Cache(size=70_000)  # two or three entries, for four processes
    write_files(cache_folder, {"notes.txt": b"mine"})

    def die(path):
        Path(path).write_bytes(b"x" * 50_000)
        os.kill(os.getpid(), signal.SIGKILL)

    os.waitpid(in_a_child(lambda: cache.read(key_of(0), 60_000, die, "entry")), 0)
    children = [in_a_child(lambda seed=seed: _hammer(cache, seed)) for seed in range(4)]
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4
    assert not list(cache_folder.glob("*.partial"))
    assert (cache_folder / "notes.txt").read_bytes() == b"mine"
    with pytest.raises(ValueError, match=r"big needs .* of cache, but its size is 70 kB"):
        cache.read(key_of("big"), 80_000, die, "big")


def test_the_entry_read_longest_ago_goes_first():
    cache, filled = Cache(size=4 * 4096), []
    for name in "abcadac":
        time.sleep(0.02)  # file times are coarse

        def fill(path, name=name):
            filled.append(name)
            Path(path).write_text(name)

        assert cache.read(key_of(name), 1, fill, name) == name.encode()
    assert filled == list("abcd")


def test_a_full_disk_says_what_to_do(cache_folder):
    def fill(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=r"is full\. Lower cache_size"):
        Cache().read(key_of(0), 1, fill, "entry")
    assert not list(cache_folder.glob("*.partial"))


def test_faults_of_the_network_lose_no_sample(bucket, url):
    kinds = [429, 503, "cut", "reset", "flip"]
    faults = [bucket.fail(kind, match=rf"{i}\.tar\?alt") for i, kind in enumerate(kinds)]
    faults.append(bucket.fail("flip", match=r"\.tar\.json\?alt"))
    assert sorted(number for number, _ in ShardedDataset(url)) == list(range(60))
    assert [fault.hits for fault in faults] == [1] * 6


def test_a_lasting_fault_names_the_shard(bucket, url):
    bucket.fail(503, math.inf, match=r"000000\.tar\?alt")
    with pytest.raises(OSError, match=f"{url}/train-000000.tar: gave up"):
        list(ShardedDataset(url, shuffle=False))


@pytest.mark.parametrize("damage", ["flipped", "cut", "missing"])
@pytest.mark.parametrize("where", ["local", "gs"])
def test_a_corrupt_shard_is_named_and_can_be_packed_again(request, tmp_path, where, damage):
    dest = f"{request.getfixturevalue('bucket').url if where == 'gs' else tmp_path}/pack"
    shard = f"{pack_numbers(tmp_path / 'source', dest, 10, 5)}/train-000001.tar"
    content = urls.read(shard)
    urls.write(shard, content[:3000] + (b"!" + content[3001:]) * (damage == "flipped"))
    if damage == "missing":
        urls.remove(shard)
    with pytest.raises((ValueError, OSError), match=shard):
        list(ShardedDataset(dest))
    urls.remove(shard)
    pack(tmp_path / "source", dest, Options(shard_size=5 * 1800))
    assert len(list(ShardedDataset(dest))) == 10


def test_a_remote_folder_is_an_image_folder(bucket, cache_folder):
    names = [f"{kind}/{i}.PNG" for kind in ("Hund", "kätzchen") for i in range(6)]
    for shade, name in enumerate(names):
        urls.write(f"{bucket.url}/pets/{name}", picture(shade))
    for clutter in ("Hund/.DS_Store", "Hund/._0.PNG", "__MACOSX/a.png", "notes.txt"):
        urls.write(f"{bucket.url}/pets/{clutter}", b"clutter")
    data = RemoteFolder(f"{bucket.url}/pets/", target_transform=lambda label: 10 * label)
    assert data.class_to_idx == {"Hund": 0, "kätzchen": 1}
    assert data.samples[6] == (f"{bucket.url}/pets/kätzchen/0.PNG", 1)
    for _ in range(2):
        images, labels = next(iter(DataLoader(data, 12)))
        assert (images.dtype, images.shape) == (torch.uint8, (12, 3, 6, 8))
        assert images[:, 0, 0, 0].tolist() == list(range(12))
        assert labels.tolist() == [0] * 6 + [10] * 6
    assert len(bucket.downloads()) == 12

    urls.write(f"{bucket.url}/pets/Hund/0.PNG", picture(99))
    urls.write(f"{bucket.url}/pets/Hund/1.PNG", picture(1)[:40])
    data = RemoteFolder(
        f"{bucket.url}/pets", lambda image: image.getpixel((0, 0)), cache_size=20_000
    )
    assert data[0] == ((99, 0, 7), 0)
    assert len(next(iter(DataLoader(data, 10, sampler=range(2, 12))))[1]) == 10
    assert len(list(cache_folder.iterdir())) <= 4
    with pytest.raises(ValueError, match=f"{bucket.url}/pets/Hund/1.PNG is not a readable image"):
        data[1]


@pytest.mark.parametrize("kind", [ShardedDataset, RemoteFolder])
def test_a_wrong_url_says_what_is_wrong(bucket, kind):
    with pytest.raises(OSError, match="the bucket absent does not exist"):
        kind("gs://absent/data")
    with pytest.raises(FileNotFoundError, match=f"{bucket.url}/typo: there is no such folder"):
        kind(f"{bucket.url}/typo")


@pytest.mark.parametrize(("mode", "content"), [("wb", b"a"), ("w", "a")])
def test_a_gcsfs_file_that_was_not_stored_never_closes_quietly(monkeypatch, mode, content):
    from torch_xla.utils import gcsfs

    def refuse(url, data):
        raise PermissionError(url)

    monkeypatch.setattr(gcsfs.urls, "write", refuse)
    file = gcsfs.open("memory://folder/a", mode)
    file.write(content)
    for call in (file.flush, file.flush, file.close):
        with pytest.raises(PermissionError, match="folder/a"):
            call()
    assert file.closed


def test_the_gcsfs_names(bucket, tmp_path):
    from torch_xla.utils import gcsfs

    for root in (f"{bucket.url}/run", str(tmp_path / "run")):
        gcsfs.generic_write("größe\n", f"{root}/a.txt", makedirs=True)
        with gcsfs.generic_open(f"{root}/a.txt", "a", encoding="utf-8") as file:
            file.write("more\n")
        with gcsfs.open(f"{root}/a.txt", encoding="utf-8") as file:
            assert list(file) == ["größe\n", "more\n"]
        with gcsfs.open(f"{root}/b.pt", "wb") as file:
            torch.save(torch.arange(3), file)
        with gcsfs.open(f"{root}/b.pt", "rb") as file:
            assert torch.load(file).tolist() == [0, 1, 2]
        gcsfs.write(f"{root}/deep/c", b"c")
        assert gcsfs.read(f"{root}/deep/c") == gcsfs.generic_read(f"{root}/deep/c") == b"c"
        blob = gcsfs.stat(f"{root}/a.txt")
        assert (blob.size, blob.isdir, abs(blob.mtime - time.time()) < 3600) == (13, False, True)
        assert [it.isdir for it in gcsfs.list(root)] == [False, False, True]
        assert (
            gcsfs.generic_glob(f"{root}/*.txt") == [gcsfs.list(f"{root}/a*")[0].path] == [blob.path]
        )
        gcsfs.remove(f"{root}/a.txt")
        with pytest.raises(FileNotFoundError, match=r"a\.txt"):
            gcsfs.remove(f"{root}/a.txt")
        gcsfs.rmtree(root)
        assert gcsfs.list(root) == []
