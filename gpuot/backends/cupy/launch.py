"""Builds kernels from `kernels/`, and checks their arguments, which CuPy does not."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

THREADS = 128
HEADERS = ("hardware.cuh", "softmax.cuh")
C_TYPES = {
    "float": np.float32,
    "double": np.float64,
    "int": np.int32,
    "unsigned": np.uint32,
    "Index": np.int64,
}

# A wheel has the sources inside the package; a checkout has them at its top.
_PACKAGED = Path(__file__).with_name("cuda")
SOURCES = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[3] / "kernels"

type Macros = tuple[tuple[str, int | str], ...]


class Parameter(NamedTuple):
    """One parameter of a kernel."""

    name: str
    dtype: Any
    pointer: bool


@dataclass(frozen=True)
class Variant:
    """A source file with its macros set."""

    file: str
    macros: Macros

    @classmethod
    def of(cls, file: str, **macros: int | str) -> "Variant":
        """With defaults for the macros of `softmax.cuh`."""
        every: dict[str, int | str] = {"REAL": "double", "CHANNELS": 0, "MEAN_COST": 0, **macros}
        return cls(file, tuple(sorted(every.items())))

    @property
    def code(self) -> str:
        """The whole translation unit, since CuPy's cache would not notice a changed header."""
        defines = "".join(f"#define {name} {value}\n" for name, value in self.macros)
        names = (*HEADERS, f"{self.file}.cu")
        return defines + "".join(
            f'#line 1 "{name}"\n{(SOURCES / name).read_text()}' for name in names
        )


def parameters(code: str, kernel: str) -> list[Parameter]:
    """A kernel's signature, read from its source."""
    defines = dict(re.findall(r"#define (\w+) +(.*)", code.replace("\\\n", "")))
    (listed,) = re.findall(rf"\n{kernel}\(([^)]*)\)", code)
    found = []
    for declaration in listed.replace("PASS", defines["PASS"]).split(","):
        kind, name = re.sub(r"\bconst\b|__restrict__|\*", " ", declaration).split()
        found.append(Parameter(name, C_TYPES[defines.get(kind.upper(), kind)], "*" in declaration))
    return found


@functools.cache
def _build(cupy: Any, variant: Variant, kernel: str, device: int) -> tuple[Any, list[Parameter]]:
    code = variant.code
    module = cupy.RawModule(code=code, options=("--std=c++17",))
    return module.get_function(kernel), parameters(code, kernel)


def launch(cupy: Any, variant: Variant, kernel: str, blocks: int, *arguments: Any) -> None:
    """Run a kernel on the current device and stream."""
    device = cupy.cuda.runtime.getDevice()
    function, signature = _build(cupy, variant, kernel, device)
    packed = []
    for (name, dtype, pointer), argument in zip(signature, arguments, strict=True):
        if not pointer:
            packed.append(dtype(argument))
            continue
        if (
            not isinstance(argument, cupy.ndarray)
            or argument.dtype != dtype
            or not argument.flags.c_contiguous
        ):
            raise TypeError(
                f"{kernel}: {name} must be a C-contiguous {dtype.__name__} device array"
            )
        if argument.size and argument.device.id != device:
            raise ValueError(
                f"the data is on GPU {argument.device.id}, but GPU {device} is current"
            )
        packed.append(argument)
    if blocks >= 2**31:
        raise ValueError(f"{kernel} would need {blocks} blocks, over CUDA's limit: split the batch")
    function((blocks,), (THREADS,), tuple(packed))
