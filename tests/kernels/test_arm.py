"""The kernels and a whole model as aarch64 code, under qemu-user. It says nothing of speed."""

import platform
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from support import jobs, tiny

LOW_BITS = "q2_ or q3_ or q4_t or iq or fp4 or q4_k_ or q4_0_"  # and the variants
# NumPy's matmul gives garbage with qemu 7.2's SVE and SME, which our kernels do not use.
NEWEST_CPU = "max,sve=off,sme=off"
pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def arm_python(tmp_path_factory):
    """Making it also shows that every dependency has an aarch64 wheel."""
    if platform.machine() == "aarch64":
        pytest.skip("the other tests run natively")
    if not (shutil.which("qemu-aarch64") and shutil.which("micromamba")):
        jobs.lacks("qemu-user and micromamba")
    folder = tmp_path_factory.mktemp("arm")
    jobs.run([jobs.HERE.parent / "tools" / "make-arm-python", folder, sys.executable])
    yield folder / "python"
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("cpu", "best"), [("cortex-a72", "neon"), ("cortex-a76", "neon-dot"), ("max", "neon-i8mm")]
)
def test_the_instruction_set_is_chosen_at_run_time(arm_python, cpu, best):
    script = "from spmd.kernels.runtime import isa; print(isa.available()[0].name)"
    assert jobs.run([arm_python, "-c", script], QEMU_CPU=cpu).stdout == f"{best}\n"


@pytest.mark.parametrize(
    "chosen",
    [
        "neon and ((test_matmul and q4_0) or (overflow and q8_0 and i8mm))",
        jobs.thorough(f"neon and not (q5 or q4_s or q6_s or q4_1 or f32 or embed or {LOW_BITS})"),
        jobs.thorough("neon and test_matmul and (q2_k or nvfp4 or iq2_xs)"),
    ],
    ids=["some", "most", "low bits"],
)
def test_the_ops(arm_python, chosen):
    tests = Path(__file__).with_name("test_ops.py")
    command = arm_python, "-m", "pytest", tests, "-k", chosen, "--hypothesis-profile", "brief"
    done = jobs.run(command, check=False, QEMU_CPU=NEWEST_CPU)
    assert done.returncode == 0, done.stdout


def test_a_model_has_the_bits_that_it_has_here(arm_python, model_file):
    def launch(script, *arguments, ranks):
        return ["env", "QEMU_CPU=cortex-a76", arm_python, script, *arguments]

    cases = [(model_file("qwen3.5-moe", "q4_0"), tiny.TOKENS[:40])]
    np.testing.assert_array_equal(jobs.logits(cases, launch), jobs.logits(cases))
