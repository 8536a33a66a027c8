"""Pictures as distributions of mass, one for each colour channel, and back."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from gpuot.backends.costs import Array
from gpuot.cli.images import read_levels, read_size

MOST_PIXELS = 2**23  # in all the pictures together


def _parse_size(size: str) -> tuple[int, int]:
    if not (sides := re.fullmatch(r"([1-9]\d{0,8})[xX]([1-9]\d{0,8})", size)):
        raise ValueError(f"--size must be a width and a height, such as 256x192, not {size!r}")
    return int(sides[1]), int(sides[2])


def common_size(
    paths: Sequence[Path], size: str | None, most: int = MOST_PIXELS
) -> tuple[int, int]:
    """The width and height to work at, from the files' headers."""
    sizes = [read_size(path) for path in paths]
    for path, other in zip(paths, sizes, strict=True):
        if size is None and other != sizes[0]:
            raise ValueError(
                f"{paths[0]} is {sizes[0][0]}x{sizes[0][1]} and {path} is {other[0]}x{other[1]}: "
                "they need one size, which --size gives them"
            )
    width, height = sizes[0] if size is None else _parse_size(size)
    if width * height * len(paths) > most:
        raise ValueError(
            f"{len(paths)} pictures of {width}x{height} are over the limit of {most:,} "
            "pixels in all: shrink them with --size"
        )
    return width, height


class Masses(NamedTuple):
    """The brightness of some pictures, or with `inverted` their darkness."""

    shapes: Array  # (pictures, channels, height, width), each of mass 1
    totals: Array  # (pictures, channels), where a full pixel is 1
    inverted: bool

    @classmethod
    def read(cls, paths: Sequence[Path], size: tuple[int, int], *, inverted: bool) -> Self:
        """With one channel if all are grey."""
        pictures = [read_levels(path, size, inverted=inverted) for path in paths]
        for path, picture in zip(paths, pictures, strict=True):
            if not picture.any():
                hint = "white" if inverted else "black (for dark shapes, use --invert)"
                raise ValueError(f"{path} has no mass: all that shows of it is {hint}")
        levels = np.stack(np.broadcast_arrays(*pictures))
        levels = levels[:, :1] if (levels == levels[:, :1]).all() else levels
        totals = levels.sum(axis=(2, 3))
        # An empty channel takes its picture's shape, so that its colour fades in along the way.
        shapes = np.where(totals[..., None, None] > 0, levels, levels.sum(axis=1, keepdims=True))
        return cls(shapes / shapes.sum(axis=(2, 3), keepdims=True), totals, inverted)

    @property
    def mode(self) -> str:
        """Pillow's name for the kind of picture that comes out."""
        return "L" if self.totals.shape[1] == 1 else "RGB"

    def picture(self, shapes: Array, weights: Array) -> Image.Image:
        """From a shape of mass 1 for each channel, and weights for the pictures' totals."""
        levels = (shapes * (weights @ self.totals / weights.sum())[:, None, None]).clip(0, 1)
        pixels = np.rint(255 * (1 - levels if self.inverted else levels)).astype(np.uint8)
        return Image.merge(self.mode, [Image.fromarray(channel) for channel in pixels])
