"""Every Python snippet and every command of the manual runs."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
PYTHON = {name: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for name, text in PAGES.items()}
COMMANDS = [
    line
    for text in PAGES.values()
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    for line in re.findall(r"^(?:gpuot|mpiexec) .*", block, re.MULTILINE)
]


def run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PATH": path}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", sorted(name for name in PYTHON if PYTHON[name]))
def test_the_snippets_run_and_converge(page, tmp_path):
    code = "\n".join(PYTHON[page])
    if "import torch" in code:
        pytest.importorskip("torch")
    strict = "import warnings, gpuot; warnings.simplefilter('error', gpuot.ConvergenceWarning)\n"
    run([sys.executable, "-c", strict + code], tmp_path)


@pytest.mark.parametrize("line", sorted(set(COMMANDS)))
def test_the_commands_run(line, tmp_path, rng):
    for name in ("star.png", "heart.png", "moon.png", "photo.jpg", "style.jpg"):
        Image.fromarray(rng.integers(0, 256, (12, 12), np.uint8)).save(tmp_path / name)
    for name in ("day0.csv", "day1.csv"):
        cells = {"x": rng.random(20), "y": rng.random(20), "type": rng.choice(["B", "T"], 20)}
        pd.DataFrame(cells).to_csv(tmp_path / name)
    np.save(tmp_path / "digits.npy", rng.random((5, 8, 8)))
    (tmp_path / "job.py").write_text(PYTHON["scale.md"][-1])
    words = shlex.split(line)
    run([sys.executable, "-m", *words] if words[0] == "gpuot" else words, tmp_path)
    assert "-o" not in words or (tmp_path / words[words.index("-o") + 1]).stat().st_size
