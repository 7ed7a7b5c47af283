"""On a real GPU, the checker finds each bug of the corpus every time, and none in real programs."""

from __future__ import annotations

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from catalogue import CUPY, JAX, LOADER, NCCL, NUMBA, TORCH, TORCH_GRAPH, compiled, each
from runs import Configuration, poolshim

CHECKED = Configuration("checked", {"POOLSHIM_CHECK": "on"})
PROGRAMS = [
    TORCH,
    TORCH_GRAPH,
    LOADER,
    replace(LOADER, name="torch_loader_async", environment=TORCH.environment),
    CUPY,
    JAX,
    NCCL,
    NUMBA,
    compiled("thrust_nosync"),
    compiled("random_workload"),
]
RUNS = 20


@each(PROGRAMS, [CHECKED])
def test_real_program_has_no_finding_and_the_bare_results(bare, result):
    assert (result.status, result.stdout) == (0, bare.stdout), str(result)
    assert [event for event in result.events if event["event"] == "finding"] == []


@pytest.fixture
def corpus(request) -> tuple[str, dict[str, str]]:
    """The program, and the kind of finding that each of its bugs must get."""
    program = str(Path(request.config.getoption("programs")) / "stream_bugs")
    listing = subprocess.check_output([program], text=True)
    return program, dict(map(str.split, listing.splitlines()))


def kinds_found(cli: str, *command: str) -> set[str]:
    results = json.loads(poolshim(cli, "check", "--json", "-", *command).stdout)
    assert results["exit_status"] == 0, command
    return {finding["kind"] for finding in results["findings"]}


@pytest.mark.parametrize("option", ["POOLSHIM_MODE=fast", "POOLSHIM_EMULATE=vgpu"])
def test_corpus_gets_the_same_findings_on_our_pools(cli, corpus, option):
    program, kinds = corpus
    found = partial(kinds_found, cli, "env", option, program)
    with ThreadPoolExecutor(8) as threads:
        rows = list(threads.map(lambda name: (name, found(name), found(name, "repaired")), kinds))
    assert rows == [(name, {kind}, set()) for name, kind in kinds.items()]


def test_every_bug_is_found_in_every_run_and_no_twin(cli, corpus, capsys):
    program, kinds = corpus
    found = partial(kinds_found, cli, program)

    def row(name: str) -> tuple[str, int, int, bool]:
        tool = ["compute-sanitizer", "--track-stream-ordered-races", "all", program, name]
        peer = subprocess.run(tool, capture_output=True, text=True, timeout=60).stdout
        times = sum(found(name) == {kinds[name]} for _ in range(RUNS))
        return name, times, len(found(name, "repaired")), bool(re.search("SUMMARY: [1-9]", peer))

    with ThreadPoolExecutor(8) as threads:
        rows = list(threads.map(row, kinds))
    with capsys.disabled():
        print(f"\n| Bug | Found, of {RUNS} | Findings in its twin | compute-sanitizer finds it |")
        print("|---|---|---|---|", *(f"| {' | '.join(map(str, r))} |" for r in rows), sep="\n")
    assert len(rows) >= 15
    assert [row[:3] for row in rows] == [(name, RUNS, 0) for name in kinds]
