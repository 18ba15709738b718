"""The engine under ThreadSanitizer and AddressSanitizer, each in a build of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.jobs import environment

pytestmark = pytest.mark.long
HERE = Path(__file__).parent
ROOT = HERE.parents[1]
OPTIONS = {
    "TSAN_OPTIONS": f"allocator_may_return_null=1 suppressions={HERE / 'uninstrumented.txt'}",
    # The engine's globals and Python's are never freed, on purpose.
    "ASAN_OPTIONS": "allocator_may_return_null=1 detect_leaks=0 alloc_dealloc_mismatch=0",
}


@pytest.fixture(scope="module", params=["thread", "address"])
def build(request):
    folder = ROOT / "build" / f"sanitize-{request.param}"
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "Python_EXECUTABLE": sys.executable,
        "PODLING_TESTS": "ON",
        "PODLING_SANITIZE": request.param,
    }
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-G", "Ninja", "-S", ROOT, "-B", folder, *definitions], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", "engine_tests", "_engine"], check=True)
    return request.param, folder


def run(*command, **variables):
    # ThreadSanitizer cannot lay out its memory where addresses are drawn from over 28 bits.
    done = subprocess.run(
        ["setarch", "--addr-no-randomize", *command],
        env=environment(**OPTIONS, **variables),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-8000:]
    return done.stdout


def library(name):
    return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()


def test_the_engines_own_tests(build):
    _, folder = build
    assert "[  PASSED  ]" in run(folder / "tests/engine/engine_tests", "--gtest_brief=1")


def test_threaded_training(build):
    kind, folder = build
    (engine,) = folder.glob("_engine*.so")
    # Python is not C++, and the sanitizer must find the library that throws as it starts.
    preload = f"LD_PRELOAD={library(f'lib{kind[0]}san.so')} {library('libstdc++.so')}"
    script = HERE / "threaded_training.py"
    assert run("env", preload, sys.executable, script, engine, CPU_NUM_DEVICES=2) == "trained\n"
