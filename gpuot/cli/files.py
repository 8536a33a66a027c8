"""What all reading and writing shares. Each failure is a `ValueError` that names the file."""

import csv
import io
import os
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from PIL import UnidentifiedImageError

from gpuot.files import replacing

FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


@contextmanager
def blame(action: str, path: Path) -> Iterator[None]:
    """`action` is `"read"` or `"write"`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of odd metadata, which we do not use
            yield
    except UnidentifiedImageError:
        raise ValueError(f"cannot {action} {path}: it is not an image in a known format") from None
    except Exception as error:  # decoders raise all kinds
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise ValueError(f"cannot {action} {path}: {cause}") from error


def check_writable(path: Path, inputs: Iterable[Path], suffixes: Sequence[str] = ()) -> None:
    """Fail now, not after the work."""
    with blame("write", path):
        if path.exists() and not path.is_file():
            raise ValueError("it is not a regular file")
        if path.exists() and not os.access(path, os.W_OK):
            raise ValueError("it is write-protected")
        if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
            raise ValueError("it is one of the inputs; choose another name")
        if suffixes and path.suffix.lower() not in suffixes:
            raise ValueError(f"its suffix must be {' or '.join(suffixes)}")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    runs = isinstance(cell, str) and FORMULA.match(cell) and not SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if runs else cell


def write_table(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """All of a CSV file or none of it. The byte-order mark tells Excel that it is UTF-8."""
    with blame("write", path), replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", "replace", newline="")
        csv.writer(text, quoting=csv.QUOTE_STRINGS).writerows(map(_inert, row) for row in rows)
        text.detach()
