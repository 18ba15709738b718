"""The examples take a URL or a pack wherever they take a folder."""

import sys

import pytest
import torch

from podling.data.pack.options import Options
from podling.data.pack.writer import pack
from podling_host.storage import urls
from support.jobs import run_script
from support.shards import picture, write_files

pytestmark = pytest.mark.long

FILES = {
    f"{split}/{kind}/{i}.png": picture(20 * i + 100 * (kind == "b"), (32, 32))
    for split, kinds in (("train", "ab"), ("val", "b"))
    for kind in kinds
    for i in range(5)
}


@pytest.fixture
def places(bucket, tmp_path):
    """The same images as a local folder, a folder in a bucket, and a pack in a bucket."""
    for name, content in FILES.items():
        urls.write(f"{bucket.url}/plain/{name}", content)
    pack(write_files(tmp_path / "plain", FILES), f"{bucket.url}/pack", Options(shard_size=6000))
    return tmp_path / "plain", f"{bucket.url}/plain", f"{bucket.url}/pack"


def summary(images, labels):
    return sorted(zip(images[:, 0, 0, 0].tolist(), labels.tolist(), strict=True))


def test_data_that_fits_in_memory(places, bucket):
    from common.images import load_images
    from common.texts import read_texts

    local, *others = (load_images(str(place), 8) for place in places)
    for other in others:
        assert other.classes == local.classes
        for ours, theirs in ((other.training, local.training), (other.held_out, local.held_out)):
            assert summary(ours.images, ours.labels) == summary(theirs.images, theirs.labels)
    urls.write(f"{places[1]}/train/a/bad.png", b"not one")
    with pytest.raises(ValueError, match=f"{places[1]}/train/a/bad.png is not a readable image"):
        load_images(places[1])
    with pytest.raises(ValueError, match="typo: no such folder"):
        load_images(f"{bucket.url}/typo")
    urls.write(f"{bucket.url}/a.csv", b"text,label\nwarm,good\nlong,bad\n")
    assert read_texts(f"{bucket.url}/a.csv").texts == ["warm", "long"]


def test_data_that_streams(places):
    from common import evaluation
    from common.streaming import loader_of, open_images

    class ByShade(torch.nn.Module):
        def forward(self, images):
            return torch.stack([0 * images[:, 0, 0, 0], images[:, 0, 0, 0]], 1)

    found = []
    for place in places:
        training, held_out, classes = open_images(str(place), 8, 0)
        images, labels = zip(*loader_of(training, 5, 4, range(5), workers=0), strict=True)
        found.append((summary(torch.cat(images), torch.cat(labels)), classes))
        assert evaluation.accuracy(ByShade(), held_out, 4) == 3 / 5  # those brighter than grey
    assert found[0] == found[1] == found[2]
    assert open_images(f"{places[1]}/train", 8, 0)[1][0][0].shape == (3, 8, 8)


def test_the_vit_trains_on_a_pack_on_two_hosts(places, tmp_path):
    import vit_spmd.train as vit_spmd

    sizes = "--image-size 8 --patch-size 4 --width 8 --depth 1 --heads 2 --steps 4 --batch-size 4"
    result = run_script(
        *("-m", "podling", "run", "--simulate", "2x1", "--", sys.executable, vit_spmd.__file__),
        *("--data", places[2], "--workers", 1, *sizes.split()),
        timeout=900,
        PODLING_TIMEOUT=600,
        XDG_STATE_HOME=tmp_path,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "step 4: loss" in result.stdout
    assert any(f"held-out accuracy: {20 * right}.0%" in result.stdout for right in range(6))
