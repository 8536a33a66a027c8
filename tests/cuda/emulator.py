"""Builds a kernel with `emulator.h`, and runs it on NumPy arrays."""

import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import threading
from pathlib import Path

import numpy as np

BUILT = Path(__file__).parents[2] / "build" / "emulated"
FLAGS = {
    None: [
        "-O2",
        "-fno-math-errno",
        "-shared",
        "-fPIC",
        "-fno-gnu-unique",
        "-fvisibility-inlines-hidden",
        "-Wl,-Bsymbolic",
    ],
    "address": [
        "-O1",
        "-fsanitize=address,undefined",
        "-fsanitize-sections=shared_memory",
        "-fno-sanitize-recover=all",
    ],
    "thread": ["-O1", "-fsanitize=thread"],
}
ONE_AT_A_TIME = threading.Lock()


class KernelFault(AssertionError):
    pass


@functools.cache
def build(code, kernel, sanitizer):
    source = f"{Path(__file__).with_suffix('.h').read_text()}\n{code}\nEXPORT({kernel})\n"
    command = [
        "g++",
        "-std=c++20",
        "-fno-strict-aliasing",
        "-fcf-protection=none",
        *FLAGS[sanitizer],
        "-xc++",
        "-",
    ]
    built = BUILT / hashlib.sha256(f"{command}{source}".encode()).hexdigest()[:20]
    if not built.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        draft = built.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, "-o", draft], input=source.encode(), check=True)
        draft.replace(built)
    return built if sanitizer else ctypes.CDLL(built)


def run(code, kernel, blocks, arguments, sanitizer, backward):
    """Arguments are arrays, which are updated in place, and NumPy scalars."""
    with ONE_AT_A_TIME:
        built = build(code, kernel, sanitizer)
        (_run_program if sanitizer else _run_library)(built, blocks, arguments, backward)


def _run_library(library, blocks, arguments, backward):
    cells = [np.array(each.ctypes.data if each.ndim else each) for each in arguments]
    values = (ctypes.c_void_p * len(cells))(*(cell.ctypes.data for cell in cells))
    library.launch.restype = ctypes.c_bool
    if not library.launch(values, blocks, backward):
        raise KernelFault("threads diverged")


def _run_program(program, blocks, arguments, backward):
    request = np.int64([blocks, backward, len(arguments)]).tobytes()
    for each in arguments:
        request += np.int64(each.nbytes if each.ndim else -1).tobytes()
        request += each.tobytes() if each.ndim else each.tobytes().ljust(8, b"\0")
    # Older sanitizers fail at random where addresses are widely randomised.
    command = ["setarch", platform.machine(), "--addr-no-randomize", program]
    options = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1"}
    done = subprocess.run(command, input=request, capture_output=True, env=os.environ | options)
    if done.returncode:
        raise KernelFault(done.stderr.decode()[:3000])
    offset = 0
    for each in arguments:
        if each.ndim and each.size:
            each.reshape(-1)[:] = np.frombuffer(done.stdout, each.dtype, each.size, offset)
            offset += each.nbytes
