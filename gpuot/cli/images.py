"""Reads and writes image files."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from gpuot.backends.costs import Array
from gpuot.cli.files import blame, check_writable
from gpuot.files import replacing

QUALITY = 95  # of lossy formats
ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
FRAME_MILLISECONDS = 60
SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


def read_photo(path: Path, *, keep_levels: bool) -> Image.Image:
    """The first frame, upright, as 8-bit RGB, or RGBA if any of it is transparent.

    Without `keep_levels`, 16-bit grey is stretched first, so that a narrow range keeps its detail.
    """
    with blame("read", path), Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        profile = image.info.get("icc_profile") if image.mode in ("RGB", "RGBA", "P") else None
        if _is_deep(image):
            image = _eight_bit(image, keep_levels)
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if image.mode == "RGBA" and image.getchannel("A").getextrema()[0] == 255:
        image = image.convert("RGB")
    image.info = {"icc_profile": profile}
    return image


def read_size(path: Path) -> tuple[int, int]:
    """The width and height when upright."""
    with blame("read", path), Image.open(path) as stored:
        width, height = stored.size
        # Pillow gives a TIFF's size upright already.
        turned = (
            stored.format != "TIFF" and stored.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS
        )
    return (height, width) if turned else (width, height)


def read_levels(path: Path, size: tuple[int, int], *, inverted: bool) -> Array:
    """The first frame's brightness or darkness, (channels, height, width), times its opacity."""
    with blame("read", path), Image.open(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if _is_deep(image):
            channels, opacity = [_deep_levels(image, keep_levels=True)], _deep_opacity(image) / 255
        else:
            *channels, opacity = (
                np.asarray(band, np.float32) / 255 for band in image.convert("RGBA").split()
            )
        masses = (
            ((1 - each if inverted else each) * opacity).astype(np.float32) for each in channels
        )
        resized = [Image.fromarray(each).resize(size, Image.Resampling.BILINEAR) for each in masses]
    return np.array(resized, np.float64)


def _is_deep(image: Image.Image) -> bool:
    """Pillow's own conversion of deep grey clips it at 255."""
    return image.mode == "F" or image.mode.startswith("I")


def _deep_levels(image: Image.Image, keep_levels: bool) -> Array:
    levels = np.asarray(image)
    low, high, white = float(levels.min()), float(levels.max()), 1 if image.mode == "F" else 65535
    if (keep_levels and not 0 <= low <= high <= white) or not np.isfinite(high - low):
        raise ValueError(f"its levels run from {low:g} to {high:g}, outside 0 to {white}")
    low, span = (0, white) if keep_levels else (low, high - low or 1)
    return (levels.astype(np.float32) - low) / span


def _deep_opacity(image: Image.Image) -> Array:
    return (np.asarray(image) != image.info.get("transparency", np.nan)) * np.uint8(255)


def _eight_bit(image: Image.Image, keep_levels: bool) -> Image.Image:
    grey = Image.fromarray(np.rint(255 * _deep_levels(image, keep_levels)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(_deep_opacity(image)))
    return grey


def check_destination(
    path: Path, mode: str, inputs: Iterable[Path], *, animated: bool = False
) -> None:
    """Fail now, not after the work, if an image of this mode could not be written."""
    check_writable(path, inputs)
    with blame("write", path):
        kind = Image.registered_extensions().get(path.suffix.lower())
        if kind not in Image.SAVE:
            raise ValueError("its suffix must name an image format, such as .png or .jpg")
        if animated and kind not in ANIMATED:
            raise ValueError(f"{kind} cannot hold an animation; use .gif, .png or .webp")
        if mode == "RGBA" and kind in ("JPEG", "MPO", "BMP", "PPM"):
            raise ValueError(f"the source has transparency, which {kind} cannot hold; use .png")
        Image.new(mode, (16, 16)).save(io.BytesIO(), kind)


def write_photo(
    image: Image.Image, path: Path, profile: bytes | None = None, later: Sequence[Image.Image] = ()
) -> None:
    """Write all of the file or none of it. With `later` frames, it is an animation that loops."""
    with blame("write", path), replacing(path) as file:
        lossy = path.suffix.lower() in (".jpg", ".jpeg", ".webp", ".avif")
        options: dict[str, Any] = {"quality": QUALITY} if lossy else {"compress_level": 2}
        if later:
            options |= {
                "save_all": True,
                "append_images": later,
                "duration": FRAME_MILLISECONDS,
                "loop": 0,
            }
        kind = Image.registered_extensions()[path.suffix.lower()]
        image.save(file, kind, icc_profile=profile, **options)
