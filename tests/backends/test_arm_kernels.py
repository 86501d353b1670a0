"""The i8mm kernels, cross-compiled and run under qemu. `scripts/check-kernels arm` runs the whole op suite that way."""

import signal
import subprocess
from pathlib import Path

from support.programs import require

CSRC = Path(__file__).parents[2] / "csrc"
MAIN = """
#include "kernels/self_test.h"
namespace tokenmill::neon { extern const Kernels kKernels; }
namespace tokenmill::i8mm { extern const Kernels kKernels; }
int main() { return !same_results(tokenmill::i8mm::kKernels, tokenmill::neon::kKernels); }
"""


def test_i8mm_gives_the_bits_of_neon(tmp_path):
    compiler = [require("aarch64-linux-gnu-g++"), "-std=c++20", "-Og", "-ffp-contract=off", f"-I{CSRC}"]
    (tmp_path / "main.cpp").write_text(MAIN)
    for isa, options in {"neon": [], "i8mm": ["-DTOKENMILL_I8MM"]}.items():
        options += [f"-DTOKENMILL_ISA={isa}", f"-march=armv8.2-a+dotprod{'+i8mm' * (isa == 'i8mm')}"]
        subprocess.run(
            [*compiler, *options, "-c", CSRC / "kernels/instance.cpp", "-o", tmp_path / f"{isa}.o"], check=True
        )
    parts = ["main.cpp", CSRC / "kernels/self_test.cpp", "neon.o", "i8mm.o"]
    subprocess.run([*compiler, "-static", *parts, "-o", "check"], cwd=tmp_path, check=True)

    def status_on(processor):
        command = [require("qemu-aarch64"), "-cpu", processor, "./check"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode

    assert status_on("max") == 0
    assert status_on("neoverse-n1") == -signal.SIGILL  # It lacks i8mm, which shows that the test used it.
