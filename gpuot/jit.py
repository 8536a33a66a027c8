"""The one place that sets how Numba compiles and caches our functions."""

import functools
import hashlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

# Not `fastmath=True`: infinities carry meaning here (zero weights, forbidden pairs).
OPTIONS: dict[str, Any] = {
    "fastmath": {"contract", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    # Callers pass in all memory. Without reference counts, code compiles and runs faster.
    "_nrt": False,
}

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit a lock that nobody releases.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock._lock._at_fork_reinit,
    )


@functools.cache
def _fingerprint(folder: Path) -> str:
    sources = [Path(__file__), *sorted(folder.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:10]


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    # Numba watches only the function's own file, so its cache name must cover the helpers' too.
    function.__qualname__ += "_" + _fingerprint(Path(inspect.getfile(function)).parent)
    return cast(F, numba.njit(nogil=True, cache=True, **OPTIONS)(function))


def helper[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that only other compiled functions call."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **OPTIONS)(function))


def shared[F: Callable[..., Any]](function: F) -> F:
    """Let compiled functions call a function that stays plain Python for everyone else."""
    return cast(F, register_jitable(**OPTIONS)(function))
