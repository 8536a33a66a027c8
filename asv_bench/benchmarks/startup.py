"""What a new process pays before and for its first answer."""

import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from sklearn.datasets import load_sample_images

FIRST_SOLVE = """
import numpy as np, gpuot
gpuot.solve_sample(*np.random.default_rng(0).random((2, 2000, 3)), reg=1e-2)
"""


def timeraw_import():
    """With Python's bytecode cached."""
    return "import gpuot"


def timeraw_first_solve():
    """With the kernels cached."""
    return FIRST_SOLVE


def timeraw_first_solve_compiling():
    """With nothing cached, as once for each installation."""
    setup = "import os, tempfile\nfolder = tempfile.TemporaryDirectory()\n"
    return FIRST_SOLVE, setup + "os.environ['NUMBA_CACHE_DIR'] = folder.name"


timeraw_first_solve_compiling.repeat = 1


class ColorCommand:
    """`gpuot color` from start to exit."""

    params, param_names = [0.01, 12], ("megapixels",)

    def setup(self, megapixels):
        self.folder = tempfile.TemporaryDirectory()
        size = [round(side * (megapixels / 12) ** 0.5) for side in (4000, 3000)]
        for name, image in zip(("source", "style"), load_sample_images().images, strict=True):
            Image.fromarray(image).resize(size).save(Path(self.folder.name, f"{name}.jpg"))

    def teardown(self, _):
        self.folder.cleanup()

    def time_color(self, _):
        command = [
            sys.executable,
            "-m",
            "gpuot",
            "color",
            "source.jpg",
            "style.jpg",
            "-o",
            "out.jpg",
        ]
        subprocess.run(command, cwd=self.folder.name, check=True)
