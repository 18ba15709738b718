"""Stream 10 GB through a 1 GB cache, and decode JPEGs side by side with the `webdataset` package.

The shards come over HTTP on loopback. For the large dataset the server sends one shard under many
names, and the index gives each its own digest, so each is downloaded and cached by itself.
"""

import argparse
import contextlib
import dataclasses
import multiprocessing
import os
import re
import resource
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader

from podling.data import ShardedDataset, layout
from podling.data.pack.options import Options
from podling.data.pack.writer import pack
from podling_host.base.sizes import decimal_size, parse_size

WORKERS, BATCH, SAMPLE_BYTES = 2, 64, 100_000
MEMORY_TARGET = 1.05
PICTURES = {"256x256": (256, 256), "500x375": (500, 375)}


class Server(ThreadingHTTPServer):
    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.sent = root, 0
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        path = self.server.root / re.sub(r"copy\d+-", "", self.path.lstrip("/"))
        if not path.is_file():
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(path.stat().st_size))
        self.end_headers()
        with path.open("rb") as file:
            sent = self.connection.sendfile(file)
        self.server.sent += sent

    def log_message(self, *_: Any) -> None:
        pass


def verdict(claim: str, holds: bool) -> bool:
    print(f"{claim}: {'holds' if holds else 'MISSED'}")
    return holds


def stream(url: str, cache: Path, bound: int) -> tuple[int, int, int]:
    """In a new process: the samples read, and the peak bytes of it and of its largest worker."""
    data = ShardedDataset(
        url, batch_size=BATCH, remainder="mask", transform=len, cache_dir=cache, cache_size=bound
    )
    loader = DataLoader(data, BATCH, num_workers=WORKERS, multiprocessing_context="fork")
    count = sum(int(real.sum()) for _, real in data.track(loader))
    if count != data.num_samples:
        raise RuntimeError(f"read {count} of {data.num_samples} samples")
    # getrusage's figure for this process would be that of the one that started it, if higher.
    own = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return count, int(own) << 10, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10


def disk_use(folder: Path) -> int:
    sizes = {}
    for entry in list(os.scandir(folder)):
        with contextlib.suppress(FileNotFoundError):
            sizes[entry.inode()] = entry.stat().st_size
    return sum(sizes.values())


def check_size(server: Server, total: int) -> bool:
    bound, source, dest = total // 10, server.root / "noise", server.root / "large"
    source.mkdir()
    for number in range(max(1, bound // 16 // SAMPLE_BYTES)):
        (source / f"{number}.bin").write_bytes(os.urandom(SAMPLE_BYTES))
    (shard,) = pack(source, dest, Options(shard_size=bound // 8)).splits["train"]
    peaks, is_bounded = [], True
    for size in (bound, total):
        copies = [
            dataclasses.replace(shard, name=f"copy{i}-{shard.name}", sha256=f"{i:064x}")
            for i in range(-(-size // shard.size))
        ]
        layout.write_index(str(dest), layout.Index({"train": copies}))
        (cache := server.root / "cache").mkdir()
        server.sent, fullest, started = 0, 0, time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(stream, f"{server.url}/large", cache, bound)
            while not result.done():
                fullest = max(fullest, disk_use(cache))
                time.sleep(0.01)
        count, *memory = result.result()
        shutil.rmtree(cache)
        print(
            f"{decimal_size(len(copies) * shard.size)} in {count:,} samples and "
            f"{time.perf_counter() - started:.0f} s: downloaded {decimal_size(server.sent)}, cache "
            f"at most {decimal_size(fullest)}, memory {memory[0] >> 20} MiB and "
            f"{memory[1] >> 20} MiB in a worker"
        )
        peaks.append(memory)
        is_bounded &= fullest <= bound
    growth = max(large / small for small, large in zip(*peaks, strict=True))
    is_bounded = verdict(f"The cache stays within {decimal_size(bound)}", is_bounded)
    claim = f"Memory is {growth:.3f} times as much for ten times the data, at most {MEMORY_TARGET}"
    return verdict(claim, growth <= MEMORY_TARGET) and is_bounded


def write_pictures(folder: Path, size: tuple[int, int], count: int) -> None:
    """Smooth shapes with grain, which compress about as photographs do."""
    chance = np.random.default_rng(0)
    for number in range(count):
        path = folder / str(number % 10) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if number >= 20:
            path.hardlink_to(folder / str(number % 10) / f"{number % 20}.jpg")
            continue
        shapes = Image.fromarray(chance.integers(0, 256, (12, 16, 3), np.uint8)).resize(size)
        grainy = np.asarray(shapes) + chance.normal(0, 12, (size[1], size[0], 1))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(path, quality=90)


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def rates(samples: Callable[[], Iterable[Any]], count: int) -> tuple[float, float]:
    """Images a second, and a second of CPU time."""
    started, used = time.perf_counter(), cpu_seconds()
    if (read := sum(1 for _ in samples())) != count:
        raise RuntimeError(f"read {read} of {count} samples")
    return count / (time.perf_counter() - started), count / (cpu_seconds() - used)


def corner(image: Image.Image) -> Any:
    return image.getpixel((0, 0))


def readers(url: str, names: list[str], cache: Path) -> dict[str, Callable[[], Iterable[Any]]]:
    """Both shuffle, and give a decoded RGB image to a transform. Neither has anything cached."""
    import webdataset

    def ours() -> Iterator[Any]:
        yield from ShardedDataset(url, transform=corner, cache_dir=cache)
        shutil.rmtree(cache, ignore_errors=True)

    def theirs() -> Iterable[Any]:
        shards = webdataset.WebDataset([f"{url}/{name}" for name in names], shardshuffle=100)
        return shards.shuffle(1000).decode("pil").to_tuple("jpg", "cls").map_tuple(corner, None)

    return {"Podling": ours, "webdataset": theirs}


def check_rate(server: Server, count: int, rounds: int) -> bool:
    ratios = []
    for name, size in PICTURES.items():
        write_pictures(server.root / f"{name} files", size, count)
        index = pack(server.root / f"{name} files", server.root / name, Options(shard_size="16MB"))
        names = [entry.name for entry in index.splits["train"]]
        each = decimal_size(sum(entry.size for entry in index.splits["train"]) // count)
        places = {"disk": str(server.root / name), "HTTP": f"{server.url}/{name}"}
        for place, url in places.items():
            both = readers(url, names, server.root / "cache")
            # The first round imports and warms up.
            runs = [[rates(it, count) for it in both.values()] for _ in range(rounds + 1)][1:]
            for unit, measure in enumerate(("second", "CPU-second")):
                ours, theirs = (median(run[side][unit] for run in runs) for side in (0, 1))
                ratios.append(median(run[0][unit] / run[1][unit] for run in runs))
                print(
                    f"{name} ({each}) from {place}, images a {measure}: Podling {ours:.0f}, "
                    f"webdataset {theirs:.0f}, ratio {ratios[-1]:.2f}"
                )
    return verdict("At least as many JPEGs as webdataset", min(ratios) >= 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["size", "rate"])
    parser.add_argument("--size", default="10GB", help="of the data; the cache has a tenth")
    parser.add_argument("--images", type=int, default=1500, help="of each size")
    parser.add_argument("--rounds", type=int, default=5, help="interleaved, of each reader")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        server, holds = Server(Path(folder)), True
        if args.only != "rate":
            holds &= check_size(server, parse_size("--size", args.size))
        if args.only != "size":
            holds &= check_rate(server, args.images, args.rounds)
    sys.exit(not holds)


if __name__ == "__main__":
    main()
