"""What --setup refuses before there is a host. The package index is a stand-in on loopback."""

import os
import socket
from pathlib import Path

import pytest
from typer.testing import CliRunner

from launcher.stand_in_cloud import Cloud
from podling_cli.main import app
from podling_host.base.errors import CommandError
from podling_host.launcher import installing
from podling_host.launcher.options import Options
from support.packages import index_wheels, make_dist, make_wheel, served

FOR_TPU = "manylinux_2_35_x86_64"


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    for version in ("2.15.0", "2.16.0"):
        make_wheel(folder, "torch", version)
    make_wheel(folder, "libtpu", "0.0.40", tag="cp312-cp312-manylinux_2_31_x86_64")
    make_wheel(folder, "torchvision", "0.28.0", "Requires-Dist: torch==2.15.0")
    make_wheel(folder, "torchvision", "0.29.0", "Requires-Dist: torch==2.16.0")
    make_wheel(folder, "torch_xla", "2.9.0")
    make_wheel(folder, "trainer", "1.0", "Requires-Dist: torch-xla")
    index_wheels(folder)
    with served(folder) as url:
        yield url


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, index):
    (folder := tmp_path / "my project").mkdir()
    monkeypatch.chdir(folder)
    for name in [it for it in os.environ if it.startswith("UV_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_DEFAULT_INDEX", index)
    monkeypatch.setenv("UV_NO_CACHE", "1")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    return make_dist(Path("dist"), "3.12", FOR_TPU)


def options(**given):
    return Options(["true"], **{"setup": True, "creates_tpu": True, "sync": Path()} | given)


def refusal(requirements=None, **given):
    if requirements is not None:
        Path("requirements.txt").write_text(requirements)
    try:
        installing.check(options(**given))
    except CommandError as error:
        return " ".join(str(error).split())
    return ""


def test_nothing_is_created_for_a_wheel_whose_python_has_no_libtpu(tmp_path, monkeypatch, project):
    cloud = Cloud(tmp_path / "cloud", monkeypatch)
    project.unlink()
    make_dist(Path("dist"), "3.10", FOR_TPU)
    for more in ([], ["--dry-run"]):
        words = ["run", "--tpu", "pod", "--create", "v5e-4", "--setup", *more, "--", "true"]
        error = CliRunner().invoke(app, words).exception
        assert "would fail on the TPU" in str(error)
        assert "libtpu" in str(error)
    assert not any("create" in call for call in cloud["calls"])


@pytest.mark.parametrize(
    ("platform", "complaint"),
    [
        ("manylinux_2_35_aarch64", "does not fit a TPU's hosts"),
        ("manylinux_2_39_x86_64", "x86_64 with Ubuntu 22.04"),
        ("macosx_14_0_arm64", "is not a manylinux wheel"),
        ("linux_x86_64", "is not a manylinux wheel"),
    ],
)
def test_wheels_for_other_systems(platform, complaint):
    assert complaint in refusal(wheels=[make_dist(Path("other"), "3.12", platform)])


def test_a_newer_image_takes_a_newer_wheel(tmp_path, monkeypatch):
    wheel = make_dist(Path("other"), "3.12", "manylinux_2_39_x86_64")
    assert refusal(wheels=[wheel], tpu_image="v6e-ubuntu-2404") == ""
    Cloud(tmp_path / "cloud", monkeypatch)
    words = ["run", "--tpu", "pod", "--setup", "--wheel", str(wheel), "--dry-run", "--create"]
    errors = [
        CliRunner().invoke(app, [*words, it, "true"]).exception for it in ("tpu7x-8", "v6e-8")
    ]
    assert (errors[0], "Ubuntu 22.04" in str(errors[1])) == (None, True)


def test_broken_and_foreign_wheels(project):
    assert "original torch-xla" in refusal(wheels=[project, make_wheel(Path(), "torch_xla", "2.8")])
    unpinned = make_wheel(Path(), "podling", tag=f"cp312-cp312-{FOR_TPU}")
    assert "does not pin the torch" in refusal(wheels=[unpinned])
    project.write_bytes(project.read_bytes()[:100])
    assert "cannot be read as a wheel" in refusal()


def test_the_newest_wheel_goes_with_the_torch_xla_beside_it(project):
    os.utime(make_dist(Path("dist"), "3.10", FOR_TPU), (0, 0))
    expected = [project.name, "torch_xla-2.9.0+podling-py3-none-any.whl"]
    assert list(installing.files(options())) == expected
    assert list(installing.files(options(wheels=[project]))) == expected


def test_without_the_torch_xla_wheel(capsys):
    next(Path("dist").glob("torch_xla*")).unlink()
    assert refusal() == ""
    assert "no torch_xla wheel beside" in capsys.readouterr().err
    assert "would replace Podling's files" in refusal("torch_xla", creates_tpu=False)
    assert "brings the original torch-xla" in refusal("trainer")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("torch==2.15.0  # old", "`torch==2.15.0`, but podling-0.1.0+torch2.16.0"),
        ("Torch<2.16; python_version >= '3.12'", "fits only torch 2.16.0"),
        ("torch_xla[tpu]~=2.8.0", "Podling replaces that torch-xla"),
        ("https://example.invalid/torch_xla-2.9.0-cp312-cp312-linux_x86_64.whl", "replaces that"),
        ("numpy==2.0 \\\n  --hash=sha256:00", "Write it without them"),
        ("numpy=2.0", "pip cannot read"),
        ("-r missing.txt", "the hosts will not have that"),
        ("-r more/old.txt", "old.txt has `torch<2`"),
        ("-r requirements.txt", "includes itself"),
    ],
)
def test_requirements_that_would_fail_on_any_host(line, complaint):
    Path("more").mkdir()
    Path("more/old.txt").write_bytes("torch<2\r\n".encode("utf-16"))
    assert complaint in refusal(line, creates_tpu=False)


def test_requirements_that_fit(capsys):
    local = make_wheel(Path("vendor"), "needed")
    lines = "torch>=2.11", "torch<2; sys_platform == 'darwin'", "torch-xla>=2.5", "torchvision"
    assert refusal("\n".join([*lines, "trainer", f"./{local}", "# torch==1"])) == ""
    assert refusal("--pre\n\ntorch==2.16.0+cpu --config-settings a=b", creates_tpu=False) == ""
    assert capsys.readouterr().err == ""


def test_files_that_would_not_arrive():
    local = make_wheel(Path("vendor"), "needed")
    assert "will not have that" in refusal(str(local.resolve()).replace(" ", "_"))
    assert "will not have that" in refusal(f"./{local}", sync=None)
    Path(".gitignore").write_text("vendor/\nrequirements.txt\n")
    assert "will not have that" in refusal(str(local))
    assert "requirements.txt" in installing.files(options())


@pytest.mark.parametrize(
    ("line", "complaint"),
    [("torchvision==0.28.0", "torch==2.15.0"), ("torchvison", "not found")],
)
def test_requirements_that_do_not_resolve(line, complaint):
    assert complaint in refusal(line)
    assert refusal(line, variables={"PIP_INDEX_URL": "http://192.0.2.1"}) == ""


def test_an_index_that_is_down_or_refuses_stops_nothing(monkeypatch, capsys):
    with socket.socket() as closed, served(Path(), status=403) as refusing:
        closed.bind(("127.0.0.1", 0))
        for url in (f"http://127.0.0.1:{closed.getsockname()[1]}", refusing):
            monkeypatch.setenv("UV_DEFAULT_INDEX", url)
            assert refusal() == ""
            assert "could not check the packages" in capsys.readouterr().err
