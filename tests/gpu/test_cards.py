"""On a real GPU of Ampere or later, each emulated card runs what the card itself could run."""

from __future__ import annotations

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from catalogue import CUPY, JAX, LOADER, NUMBA, TORCH, each, script
from runs import Configuration, Program, poolshim

CARDS = {"gtx980": 52, "gtx1080": 61, "v100": 70, "t4": 75, "a100": 80, "rtx3090": 86}
SOURCE = Path(__file__).with_name("cards.cu")
TRANSFORMER = script("transformer_inference", "transformers")
THRUST = Program("thrust_fallback", ["{examples}/thrust_fallback"])


def emulating(*cards: str) -> list[Configuration]:
    return [Configuration(card, {"POOLSHIM_EMULATE": card}) for card in cards]


def real_target() -> str:
    query = ["nvidia-smi", "--id=0", "--query-gpu=compute_cap", "--format=csv,noheader"]
    return "sm_" + subprocess.check_output(query, text=True, timeout=30).strip().replace(".", "")


def build(folder: Path, targets: list[str], nvcc: str = "nvcc") -> str:
    path = str(folder / "-".join(targets))
    flags = [f"-gencode=arch=compute_{each.split('_')[1]},code={each}" for each in targets]
    subprocess.run([nvcc, "-std=c++17", *flags, "-o", path, SOURCE], check=True, timeout=120)
    return path


def listed_targets(program: str) -> list[tuple[str, int]]:
    """Those of the images that have our kernel, which the linker's own image has not."""
    text = subprocess.check_output(["cuobjdump", "-symbols", "-ptx", program], text=True)
    entries = re.findall(r"Fatbin (elf|ptx) code:.*?arch = sm_(\d+)(.*?)(?=Fatbin |\Z)", text, re.S)
    return [(kind, int(number)) for kind, number, body in entries if "mark" in body]


def can_run(card: int, targets: list[tuple[str, int]]) -> bool:
    return any(n <= card and (kind == "ptx" or n // 10 == card // 10) for kind, n in targets)


@pytest.mark.parametrize(
    ("variable", "targets"),
    [
        (None, []),
        (None, ["sm_75"]),
        (None, ["sm_86"]),
        (None, ["compute_80"]),
        ("NVCC_12", ["sm_50", "sm_70"]),
        ("NVCC_12", ["compute_61"]),
    ],
)
def test_matrix_gives_the_verdicts_that_cuobjdump_implies(cli, tmp_path, variable, targets):
    if variable and variable not in os.environ:
        pytest.skip(f"{variable} does not name CUDA 12's nvcc")
    program = build(tmp_path, [*targets, real_target()], os.environ.get(variable or "", "nvcc"))
    result = poolshim(cli, "matrix", "--json", "-", "--profiles", ",".join(CARDS), "--", program)
    bare, *cells = json.loads(result.stdout)["cells"]
    assert (bare["outcome"], len(cells)) == ("passed", 2 * len(CARDS))
    listed = listed_targets(program)
    for cell in cells:
        assert (cell["outcome"] == "passed") == can_run(CARDS[cell["profile"]], listed), cell
        assert cell["kernels"]["not_judged"] == 0


def test_errors_are_the_drivers_own_call_for_call(cli, tmp_path):
    bare = subprocess.run([build(tmp_path, ["sm_75"])], capture_output=True, text=True, timeout=60)
    emulated = poolshim(cli, "run", "--emulate", "t4", "--", build(tmp_path, [real_target()]))
    assert "launch: 209" in bare.stdout
    assert emulated.stdout == bare.stdout


def test_impersonation_catches_a_bug_in_an_older_branch(cli, tmp_path):
    program = build(tmp_path, ["sm_75", "compute_75", real_target()])
    for card, output in [("t4", "sum 32\n"), ("t4,impersonate=on", "sum 16\n")]:
        assert poolshim(cli, "run", "--emulate", card, "--", program, "branch").stdout == output


@pytest.mark.parametrize(
    ("profile", "lacking"),
    [
        ("t4", {"shared", "cluster", "window"}),
        ("a100", {"cluster"}),
        ("vgpu,arch=86", {"cluster", "managed"}),
    ],
)
def test_feature_works_just_where_its_attribute_says_so(request, cli, profile, lacking):
    program = str(Path(request.config.getoption("programs")) / "cards")
    result = poolshim(cli, "run", "--emulate", profile, "--", program, "features")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert (result.returncode, len(rows)) == (0, 5), result.stderr
    assert {name for name, has, _ in rows if has == "no"} == lacking
    assert {name for name, _, code in rows if code != "0"} == lacking


def test_passing_maxwell_cell_names_the_card_to_try(request, cli):
    program = str(Path(request.config.getoption("programs")) / "cards")
    result = poolshim(cli, "matrix", "--profiles", "maxwell", "--", program)
    assert result.returncode == 0 and "gtx980" in result.stdout + result.stderr


@each([TORCH, LOADER, TRANSFORMER], emulating("t4", "a100", "rtx3090"))
def test_pytorch_runs_on_the_cards_that_it_has_code_for(bare, result):
    assert (result.status, result.stdout) == (0, bare.stdout), str(result)


@each([TORCH, LOADER, TRANSFORMER], emulating("gtx980", "gtx1080", "v100"))
def test_pytorch_fails_on_older_cards_and_the_first_kernels_library_is_named(program, result):
    assert result.status != 0, str(result)
    refused = [e["file"] for e in result.events if e.get("verdict") == "refused"]
    # That one begins with a matrix product.
    library = "libcublasLt.so" if program is TORCH else "libtorch_cuda.so"
    assert refused and refused[0].startswith(library), str(result)


@each([CUPY, JAX, NUMBA], emulating("t4"))
def test_programs_that_compile_at_run_time_get_no_false_failure(bare, result):
    assert (result.status, result.stdout) == (0, bare.stdout), str(result)


@each([THRUST], emulating("t4,impersonate=on"))
def test_thrust_runs_on_an_impersonated_card(bare, result):
    assert (result.status, result.stdout) == (0, bare.stdout), str(result)
    assert any(event.get("verdict") == "runs" for event in result.events)
