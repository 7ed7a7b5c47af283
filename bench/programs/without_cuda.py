"""Small processes that never use CUDA. They inherit the preload from this one."""

import os
import shutil
import subprocess

from protocol import report, run_named, time_warm


def preload_time() -> None:
    program = shutil.which("true") or "/bin/true"
    environment = dict(os.environ)

    def start_and_wait() -> None:
        _, status = os.waitpid(os.posix_spawn(program, [program], environment), 0)
        if status != 0:
            raise ChildProcessError(f"{program} ended with wait status {status}")

    time_warm("preload_time", start_and_wait, repetitions=40)


def preload_memory() -> None:
    """Counts every resident page, those shared with other processes too."""
    mappings = subprocess.check_output(["cat", "/proc/self/smaps"], text=True)
    kib = sum(int(line.split()[1]) for line in mappings.splitlines() if line.startswith("Rss:"))
    report("preload_memory", resident_bytes=1024 * kib)


run_named(preload_time, preload_memory)
