"""Builds the host programs of these tests with g++, and keeps them until their sources change."""

import hashlib
import os
import platform
import subprocess
from pathlib import Path

from amp_kit.ops.cuda.program import Program

ROOT = Path(__file__).parents[3]
KERNELS = ROOT / "kernels"
EMULATION = Path(__file__).with_name("emulation")
SHARED = ("-shared", "-fPIC")


def gxx(sources, flags, kernels=KERNELS):
    command = ["g++", "-std=c++17", *flags, *(str(EMULATION / name) for name in sources)]
    inputs = sorted([*EMULATION.iterdir(), *kernels.rglob("*.h"), *kernels.glob("cuda/*")])
    version = subprocess.check_output(["g++", "--version"])
    key = repr([command, version, platform.machine(), *(path.read_bytes() for path in inputs)])
    target = ROOT / "build" / "cuda-tests" / hashlib.sha256(key.encode()).hexdigest()[:24]
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, f"-I{kernels}", "-o", partial], check=True)
        partial.replace(target)
    return target


def emulation_of(kernel, sources, flags, kernels=KERNELS):
    """One build serves every combination of formats. All other macros are the launcher's own."""
    macros = Program(kernel, 0).macros() | {"AMP_FORMATS": "emulation::formats"}
    defines = [f"-D{name}={value}" for name, value in macros.items()]
    # A CUDA compiler lets a uint4 alias anything, and the launcher forbids fused multiply-add.
    like_cuda = ["-fno-strict-aliasing", "-ffp-contract=off"]
    return gxx(["kernel.cpp", *sources], [*flags, *like_cuda, "-pthread", *defines], kernels)
