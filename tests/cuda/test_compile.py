"""Every variant builds with NVRTC for real cards, and keeps its work in registers."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from gpuot.backends.cupy import backend, operands
from gpuot.backends.cupy.launch import SOURCES, Variant
from tests.cuda import nvrtc

pytestmark = pytest.mark.cuda

MOST_SPILLED_BYTES = 64
AVERAGES = [
    {"REAL": real, "CHANNELS": c} for real in ("float", "double") for c in (0, backend.CHANNELS)
]
PASSES = [*AVERAGES, {"CHANNELS": 1, "MEAN_COST": 1}]


def variants(file, passes, **choices):
    settings = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    return [Variant.of(file, **kind, **setting) for kind in passes for setting in settings]


VARIANTS = {
    "merge": variants("merge", [{}], CHANNELS=(0, 1, backend.CHANNELS)),
    "lines": variants("lines", [{}], OUTPUTS=(4, 8, 16, 32)),
    "staggered": variants("staggered", [{"NEWTON_STEPS": 3}], REAL=("float", "double")),
    "sparse": variants("sparse", PASSES[2:]),
    "stored": variants("stored", PASSES, STORED=("float", "double"), ORDERED=(0, 1)),
    "distance": [
        *variants("distance", PASSES, NORM=(2,), ROOT=(0, 1, 2)),
        *variants("distance", PASSES, NORM=(1,), ROOT=(1,)),
    ],
    "quadratic": variants("quadratic", AVERAGES, AXES=range(1, operands.MOST_QUADRATIC_AXES + 1)),
    "tensor": [
        Variant.of("tensor", REAL="float", STEPS=steps, BANDS=operands.tensor_bands(steps))
        for steps in range(2, 3 * operands.MOST_TENSOR_AXES // 16 + 1)
    ],
}


@pytest.mark.parametrize("file", sorted(path.stem for path in SOURCES.glob("*.cu")))
@pytest.mark.parametrize("architecture", [80, 90])
def test_variants_compile_with_bounded_spills(file, architecture):
    with ThreadPoolExecutor() as pool:
        spills = pool.map(
            lambda variant: nvrtc.build(variant.code, architecture)[1], VARIANTS[file]
        )
        heavy = {
            v.macros: size
            for v, size in zip(VARIANTS[file], spills, strict=True)
            if size > MOST_SPILLED_BYTES
        }
    assert not heavy
