"""Draws pictures for the manual. `GPUOT_DATA` names a folder with the cells and the mesh."""

import os
import re
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial.transform import Rotation

import gpuot

HERE = Path(__file__).parent


def examples(page):
    """The variables that a page's snippets leave."""
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (HERE / page).read_text(), re.S)), names)
    return SimpleNamespace(**names)


def panels(*titles, rows=1):
    """The axes of a new figure."""
    columns = len(titles) // rows
    _, axes = plt.subplots(rows, columns, figsize=(3.2 * columns, 3 * rows), layout="constrained")
    for ax, title in zip(axes.flat, titles, strict=True):
        ax.set(title=title, xticks=[], yticks=[])
    return axes.ravel()


def plans():
    """One pair of clouds, with outliers, under three settings; and a barycenter."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 40, 2)) * 0.4 + [[[0, 0]], [[2, 1]]]
    y[:5] += [1, -3]
    settings = {"Exact": {}, "Entropic": {"reg": 0.1}, "Partial": {"mass": 0.85}}
    *axes, last = panels(*settings, "Barycenter")
    for ax, options in zip(axes, settings.values(), strict=True):
        plan = gpuot.solve_sample(x, y, **options).plan * len(x)
        for i, j in np.argwhere(plan > 0.02):
            ax.plot(*np.transpose([x[i], y[j]]), "k", alpha=min(plan[i, j], 1) / 2, lw=1)
        for cloud in (x, y):
            ax.plot(*cloud.T, ".")
    ring = np.exp(2j * np.pi * np.linspace(0, 1, 100)[:, None]).view(float)
    square = ring / np.abs(ring).max(axis=1, keepdims=True) + [5, 5]
    for cloud in (ring, square, gpuot.barycenter_sample([ring, square]).barycenter):
        last.plot(*cloud.T, ".", ms=3)


def low_rank():
    """Time points of cells, and a mesh with a turned copy."""
    data, rng = Path(os.environ["GPUOT_DATA"]), np.random.default_rng(0)
    left, *sides = panels("Cells at four times", "A mesh", "Its turned copy")
    cells = np.load(data / "cells_emt.npz")
    times = [cells["embedding"][cells["time"] == time] for time in range(4)]
    for x in times:
        left.plot(*x[:, :2].T, ".", ms=2, alpha=0.5)
    for x, y in pairwise(times):
        U, V, g = gpuot.solve_sample(x, y, rank=8).factors
        start, end = ((factor / g).T @ side[:, :2] for factor, side in [(U, x), (V, y)])
        left.quiver(*start.T, *(end - start).T, angles="xy", scale_units="xy", scale=1, zorder=3)
    mesh = rng.permutation(np.load(data / "mesh_spot.npz")["vertices"])[:1500, ::-1]
    turned = rng.permutation(Rotation.from_rotvec([0.3, 0.4, 2.0]).apply(mesh))
    colours = (mesh - mesh.min(axis=0)) / np.ptp(mesh, axis=0)
    carried = gpuot.solve_gromov_sample(mesh, turned).push(colours).clip(0, 1)
    for ax, points, tints in zip(sides, (mesh, turned), (colours, carried), strict=True):
        order = np.argsort(points[:, 2])
        ax.scatter(*points[order, :2].T, 25, tints[order])


def losses():
    """The gradient, and the trained generator."""
    page = examples("losses.md")
    left, right = panels("Down the gradient", "A trained generator")
    for cloud in (page.x, page.y):
        left.plot(*cloud.T, ".")
    left.quiver(*page.x.T, *-page.slopes.T, angles="xy")
    right.plot(*page.data.T, ".")
    right.plot(*page.generator(page.torch.randn(256, 4)).detach().T, ".", ms=3)


def learning():
    """One panel for each example."""
    page = examples("learning.md")
    titles = "jko", "particles", "fit_measure", "learn_metric", "inverse_transport", "fit_gaussian"
    jko, particles, fit, metric, inverse, gaussian = panels(*titles, rows=2)
    for frame, tint in zip(page.frames[::4], plt.cm.viridis(np.linspace(0, 1, 6)), strict=True):
        jko.plot(page.cells, frame, color=tint)
    particles.plot(*np.moveaxis(page.paths, 2, 0), "C0", lw=0.5)
    particles.plot(*page.ring.T, ".C1")
    for cloud in (page.data, page.fit.parameters[:2] + page.fit.parameters[2:] * page.noise):
        fit.plot(*cloud.T, ".", ms=3)
    for cloud, label in zip(page.clouds, page.labels, strict=True):
        metric.plot(*cloud.T, f".C{label}", ms=3)
    direction = np.linalg.svd(page.L)[0][:, 0]
    metric.axline((0, 0), direction, color="k", label="the axis that counts")
    inverse.plot([0, 1], [2, 1], "o", ms=14, label="true weights")
    inverse.plot([0, 1], page.weights, "x", ms=9, label="recovered")
    inverse.set(xlim=(-1, 2), ylim=(0, 3), yticks=[1, 2])
    z = np.mgrid[-3:3:60j, -3:3:60j]
    gaussian.contourf(
        *z, np.exp(page.log_density(z.reshape(2, -1).T)).reshape(60, 60), cmap="Greys"
    )
    circle = np.exp(2j * np.pi * np.linspace(0, 1, 100)[:, None]).view(float)
    for name, found in {"full": page.full, "mean field": page.diagonal}.items():
        gaussian.plot(*(found.mean + 2 * circle @ np.linalg.cholesky(found.cov).T).T, label=name)
    for ax in (metric, inverse, gaussian):
        ax.legend()


if __name__ == "__main__":
    for draw in (plans, low_rank, losses, learning):
        draw()
        plt.savefig(HERE / f"{draw.__name__.replace('_', '-')}.png", dpi=80)
