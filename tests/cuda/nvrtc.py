"""Compiles a kernel for real cards, with no driver. As a script, it counts instructions a pair."""

import re
import subprocess
import tempfile
from pathlib import Path

from gpuot.backends.cupy.launch import Variant


def build(code, architecture):
    """The cubin, and the most bytes that any of its kernels spills."""
    from cuda.bindings import nvrtc

    options = [
        b"--std=c++17",
        f"--gpu-architecture=sm_{architecture}".encode(),
        b"--ptxas-options=-v",
    ]
    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"variant.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    # An array that did not stay in registers shows as a stack frame.
    return bytes(cubin), max(
        map(int, re.findall(rb"(\d+) bytes (?:spill stores|stack frame)", log))
    )


def instructions_per_pair(variant, kernel, pairs):
    """In the tightest loop that takes an exponential for each of so many pairs. Needs cuobjdump."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(build(variant.code, 90)[0])
        listing = subprocess.check_output(
            ["cuobjdump", "-sass", "-fun", kernel, file.name], text=True
        )
    lines = [
        (int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,5})\*/ +([^;]+);", listing)
    ]
    jumps = [(int(to[1], 16), at) for at, text in lines if (to := re.search(r"BRA.*0x(\w+)", text))]
    loops = [[text for at, text in lines if start <= at <= end] for start, end in jumps]
    return min(len(loop) for loop in loops if "".join(loop).count("MUFU.EX2") >= pairs) / pairs


if __name__ == "__main__":
    stored = Variant.of("stored", REAL="float", STORED="float", ORDERED=0)
    for label, *loop in [
        ("quadratic, d = 3", Variant.of("quadratic", REAL="float", AXES=3), "quadratic", 32),
        ("quadratic, d = 8", Variant.of("quadratic", REAL="float", AXES=8), "quadratic", 32),
        (
            "tensor cores, d = 16",
            Variant.of("tensor", REAL="float", STEPS=3, BANDS=2),
            "products",
            32,
        ),
        (
            "tensor cores, d = 64",
            Variant.of("tensor", REAL="float", STEPS=12, BANDS=2),
            "products",
            32,
        ),
        ("stored, along rows", stored, "along_rows", 16),
        ("stored, down columns", stored, "down_columns", 16),
    ]:
        print(f"{label}: {instructions_per_pair(*loop):.2f}")
