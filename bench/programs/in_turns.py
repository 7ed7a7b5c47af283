#!/usr/bin/env python3
"""Runs whole programs bare and under the shim, in turns, and prints a Markdown table.

The exit status is 1 if a program fails, or its results differ from the bare ones.
"""

from __future__ import annotations

import argparse
import ctypes
import math
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Program:
    name: str
    framework: str
    title: str
    copy_bound: bool = False


PROGRAMS = [
    Program("move_model", "torch", "Transformers: move GPT-2 (475 MiB) to the GPU", True),
    Program("render_frames", "cupy", "CuPy: render and fetch 60 full-HD frames", True),
    Program("filter_images", "numba", "Numba: filter 40 images of 7.9 MiB", True),
    Program("sort_vectors", "thrust", "Thrust: sort 40 host vectors of 7.6 MiB", True),
    Program("classify_images", "torch", "Transformers: ResNet-18 on unpinned batches of 20"),
    Program("save_model", "torch", "PyTorch: `torch.save` of GPT-2 from the GPU"),
    Program("square_roots", "cupy", "CuPy without its pool: 60 array operations"),
    Program("train_on_pinned_batches", "torch", "PyTorch: 50 training steps on pinned batches"),
    Program("train_resnet", "torch", "Transformers: 10 ResNet-18 training steps on a pinned batch"),
    Program("project_batches", "jax", "JAX: multiply 40 batches of 4 MiB"),
    Program("train_flax", "jax", "JAX: 200 training steps of a small Flax model"),
]


class Card:
    def __init__(self) -> None:
        self._nvml = ctypes.CDLL("libnvidia-ml.so.1")
        self._handle = ctypes.c_void_p()
        self._nvml.nvmlInit_v2()
        self._nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(self._handle))

    def used_mib(self) -> int:
        total_free_used = (ctypes.c_ulonglong * 3)()
        if self._nvml.nvmlDeviceGetMemoryInfo(self._handle, total_free_used) != 0:
            raise OSError("NVML cannot read the card's memory")
        return int(total_free_used[2]) >> 20


class Process:
    def __init__(self, program: Program, build: Path, options: list[str] | None) -> None:
        command = [sys.executable, str(HERE / f"with_{program.framework}.py"), program.name]
        if program.framework == "thrust":
            command = [str(build / "bench/bench_thrust")]
        env = {k: v for k, v in os.environ.items() if not k.startswith(("POOLSHIM_", "LD_PRELOAD"))}
        if options is not None:
            env["LD_PRELOAD"] = str(build / "lib/libpoolshim.so")
            env |= dict(option.partition("=")[::2] for option in options)
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, bufsize=0)

    def read(self) -> list[int]:
        assert self._child.stdout
        if not (line := self._child.stdout.readline()):
            raise OSError("it ended early")
        return [int(word) for word in line.split()]

    def run(self) -> list[int]:
        assert self._child.stdin
        self._child.stdin.write(b"\n")
        return self.read()

    def warm_up(self, card: Card) -> int:
        """Starts CUDA and runs twice. Returns the most device memory that this added."""
        before = peak = card.used_mib()
        with ThreadPoolExecutor() as thread:
            runs = thread.submit(lambda: (self.run(), self.run()))
            while not runs.done():
                peak = max(peak, card.used_mib())
                time.sleep(0.002)
            runs.result()
        return peak - before

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self._child.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def stop(self) -> None:
        self._child.kill()
        self._child.wait()


def margin_of(logs: list[float]) -> float:
    """Half of the 95% interval of their mean, by an approximation of Student's t."""
    return (1.96 + 3 / (len(logs) - 1)) * statistics.stdev(logs) / math.sqrt(len(logs))


def compare(program: Program, pair: list[Process], card: Card, seconds: float) -> float:
    memory = [each.warm_up(card) for each in pair]
    cpu = [-each.cpu_seconds() for each in pair]
    times: list[list[int]] = [[], []]
    logs: list[float] = []
    deadline = time.monotonic() + seconds
    while len(logs) < 6 or (margin_of(logs) > 0.03 and time.monotonic() < deadline):
        digests = set()
        for side in (0, 1) if len(logs) % 2 else (1, 0):
            nanoseconds, digest = pair[side].run()
            times[side].append(nanoseconds)
            digests.add(digest)
        if len(digests) > 1:
            raise OSError("its results differ from the bare ones")
        logs.append(math.log(times[0][-1] / times[1][-1]))

    mean, margin = statistics.fmean(logs), margin_of(logs)
    cpu = [(then + now.cpu_seconds()) / len(logs) for then, now in zip(cpu, pair, strict=True)]
    cells = [
        program.title + " (*)" * program.copy_bound,
        ", ".join(f"{statistics.median(each) / 1e6:.1f}" for each in times),
        f"{math.exp(mean):.2f} ({math.exp(mean - margin):.2f} to {math.exp(mean + margin):.2f})",
        str(len(logs)),
        ", ".join(map(str, memory)),
        ", ".join(f"{each * 1000:.0f}" for each in cpu),
    ]
    print("|", " | ".join(cells), "|", flush=True)
    return math.exp(mean)


def main() -> int:
    names = [program.name for program in PROGRAMS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"), metavar="FOLDER")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--seconds", type=float, default=8, help="to narrow each interval to 3%%")
    parser.add_argument(
        "--options", nargs="+", default=["POOLSHIM_MODE=fast"], metavar="NAME=VALUE"
    )
    arguments = parser.parse_args()
    card = Card()
    pairs = {
        program: [
            Process(program, arguments.build.resolve(), each) for each in (None, arguments.options)
        ]
        for program in PROGRAMS
        if program.name in arguments.only
    }
    status = 0
    for program, pair in list(pairs.items()):
        try:
            for each in pair:
                each.read()
        except OSError as error:
            print(f"{program.name}: {error}", file=sys.stderr)
            status = 1
            for each in pairs.pop(program):
                each.stop()

    print("| Program | ms: bare, ours | Gain (95%) | Turns | Peak MiB | CPU ms |")
    print("|" + " --- |" * 6)
    gains = []
    for program, pair in pairs.items():
        try:
            gain = compare(program, pair, card, arguments.seconds)
            gains += [gain] * program.copy_bound
        except OSError as error:
            print(f"{program.name}: {error}", file=sys.stderr)
            status = 1
        for each in pair:
            each.stop()
    if gains:
        print(f"\n(*) Bound by pageable copies: {statistics.geometric_mean(gains):.2f} in the mean")
    return status


if __name__ == "__main__":
    sys.exit(main())
