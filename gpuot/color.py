"""Colour transfer: give one photo the colours of another."""

import numpy as np
from PIL import Image, ImageFilter

from gpuot.api.solve import solve_sample
from gpuot.backends.costs import Array

DEFAULT_REG = 1e-3
TOL = 1e-3
BIN_WIDTH = 6  # in 8-bit levels: about the blur of the default reg
SURVEYED_PIXELS = 1_000_000
LATTICE = 52  # nodes on each axis of the look-up table: one every five levels


def transfer(
    source: Image.Image,
    style: Image.Image,
    *,
    reg: float = DEFAULT_REG,
    backend: str | None = None,
    progress: bool = False,
) -> Image.Image:
    """`source` with every pixel moved by the optimal map from its colours to those of `style`.

    Both are RGB or RGBA. A pixel counts in proportion to its opacity, and the source's is kept.
    `reg` is in squared units of each photo's range of levels: more is smoother and duller.
    """
    for name, image in [("source", source), ("style", style)]:
        if image.mode not in ("RGB", "RGBA"):
            raise ValueError(f"{name} has mode {image.mode}: convert it to RGB or RGBA")
    # The optimal map does not change when either cloud is shifted or scaled. At full range, a dull
    # photo gets as many bins and nodes as a vivid one.
    x, a, low, span = _histogram(source, "source")
    y, b, style_low, style_span = _histogram(style, "style")
    result = solve_sample(x, y, a, b, reg=reg, tol=TOL, backend=backend, progress=progress)

    steps = np.linspace(0, 1, LATTICE)
    nodes = np.stack(
        np.meshgrid(steps, steps, steps, indexing="ij")[::-1], axis=-1
    )  # red is fastest
    table = (style_low + style_span * result.map(nodes.reshape(-1, 3))) / 255
    stretch = np.clip(np.rint((np.arange(256) - low[:, None]) * 255 / span), 0, 255)
    levels = np.append(stretch, np.arange(256))[: 256 * len(source.mode)]
    recoloured = source.point(levels.tolist()).filter(ImageFilter.Color3DLUT(LATTICE, table))
    recoloured.info = {}
    return recoloured


def _histogram(image: Image.Image, name: str) -> tuple[Array, Array, Array, float]:
    """Each bin's mean colour in the unit cube, its weight, and the cube's corner and side."""
    pixels = np.asarray(image).reshape(-1, len(image.mode))
    if image.mode == "RGBA":
        pixels = pixels[pixels[:, 3] > 0]
        if not len(pixels):
            raise ValueError(f"the {name} is wholly transparent, so it has no colours")
    low = np.array([pixels[:, channel].min() for channel in range(3)], float)
    span = float(max(1, *(pixels[:, channel].max() - low[channel] for channel in range(3))))
    if len(pixels) > SURVEYED_PIXELS:
        pixels = pixels[
            np.sort(np.random.default_rng(0).integers(len(pixels), size=SURVEYED_PIXELS))
        ]

    colours = (pixels[:, :3] - low) / span
    opacity = pixels[:, 3] / 255 if image.mode == "RGBA" else np.ones(len(pixels))
    side = 255 // BIN_WIDTH + 1
    bins = np.ravel_multi_index(tuple((colours.T * (255 / BIN_WIDTH)).astype(int)), (side,) * 3)
    weights = np.bincount(bins, opacity)
    used = weights > 0
    sums = np.stack([np.bincount(bins, opacity * channel)[used] for channel in colours.T], axis=1)
    return sums / weights[used, None], weights[used] / weights.sum(), low, span
