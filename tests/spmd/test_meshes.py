"""Meshes follow the chips' coordinates, whatever the devices' numbers."""

import random

import numpy as np
import pytest

import torch_xla.distributed.spmd as xs
from podling.job import topology
from podling_host.cluster import tpu_types


@pytest.fixture
def lay(monkeypatch):
    """The slice and coordinates at each place of a mesh over devices in a shuffled order."""

    def lay(name, ici, dcn=None, slices=1, keep=lambda it: True):
        one = filter(keep, tpu_types.device_attributes(tpu_types.parse(name)))
        devices = [it | {"slice_index": n} for it in one for n in range(slices)]
        random.Random(0).shuffle(devices)
        monkeypatch.setattr("podling.spmd.mesh.device_attributes", lambda: devices)
        monkeypatch.setattr(topology, "count", lambda: len(devices))
        mesh = xs.HybridMesh(ici_mesh_shape=ici, dcn_mesh_shape=dcn)
        places = np.array([(it["slice_index"], *it["coords"]) for it in devices])
        return places[mesh.get_logical_mesh()]

    return lay


def hops(places, axis):
    """The most links between consecutive devices along an axis."""
    return np.abs(np.diff(places, axis=axis)).sum(-1).max()


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("v5e-16", (16,), [1]),
        ("v5e-16", (4, 4), [1, 1]),
        ("v5e-32", (4, 8), [1, 1]),
        ("v5e-32", (8, 4), [1, 1]),
        ("v5e-64", (16, 4), [2, 1]),
        ("v4-64", (8, 4), [1, 1]),
        ("v5p-384", (12, 4, 4), [1, 1, 1]),
        ("v3-32", (16, 2), [1, 0]),  # the last axis joins the cores of a chip
        ("v3-32", (4, 8), [1, 1]),
    ],
)
def test_each_axis_joins_near_chips(lay, name, shape, expected):
    places = lay(name, shape)
    assert [hops(places, axis) for axis in range(len(shape))] == expected


@pytest.mark.parametrize(("name", "shape"), [("v5e-8", (8,)), ("v5e-64", (16, 4))])
def test_a_last_axis_two_chips_wide_is_a_ring(lay, name, shape):
    assert hops(lay(name, shape)[..., [0, -1], :], -2) == 1


def test_only_the_outer_factor_of_an_axis_crosses_slices(lay):
    places = lay("v5e-16", (4, 4), (2, 1), slices=2)
    assert (places[..., 0] == np.repeat([0, 1], 16).reshape(8, 4)).all()
    assert hops(places, 1) == hops(places[:4], 0) == 1
    with pytest.raises(ValueError, match=r"2 slice\(s\) of 16 device"):
        lay("v5e-16", (8, 4), slices=2)


def test_some_of_a_grids_chips_still_make_a_mesh(lay):
    places = lay("v5e-4", (3,), keep=lambda it: it["coords"] != [0, 1, 0])
    assert places[:, 1:3].tolist() == [[0, 0], [1, 0], [1, 1]]
