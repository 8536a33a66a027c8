"""Results and checkpoints on disk: a `.npz` of plain arrays, with a JSON header and no pickle."""

import hashlib
import json
import os
import time
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpuot.api.placement import on_host
from gpuot.backends.costs import Array
from gpuot.files import replacing
from gpuot.solvers.driver import Step

type PathLike = str | os.PathLike[str]

FORMAT, VERSION = "gpuot", 1
SHORTEST_WAIT, WAIT_PER_WRITE = 1.0, 20.0  # seconds between checkpoints, and for each of writing
FACTS = (
    "converged",
    "status",
    "method",
    "backend",
    "reg",
    "tol",
    "marginal_error",
    "n_iter",
    "local",
)


def write(path: PathLike, kind: str, facts: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Atomically."""
    header = json.dumps(
        {"format": FORMAT, "version": VERSION, "kind": kind, "arrays": list(arrays), **facts}
    )
    with replacing(Path(path)) as file:
        np.savez(file, allow_pickle=False, header=np.array(header), **arrays)


def read(path: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, Array]]:
    """The header and the arrays of a whole file of this kind."""
    with Path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as stored:
                facts = json.loads(str(stored["header"]))
                ours, version, found = (
                    facts["format"] == FORMAT,
                    int(facts["version"]),
                    facts["kind"],
                )
                arrays = (
                    {name: stored[name] for name in facts["arrays"]}
                    if ours and version <= VERSION
                    else {}
                )
        except (
            zipfile.BadZipFile,
            zlib.error,
            KeyError,
            ValueError,
            TypeError,
            EOFError,
            OSError,
            NotImplementedError,
            RuntimeError,
        ) as error:
            raise ValueError(f"{path} is damaged, or is not a file of gpuot's ({error})") from None
    if not ours or found != kind:
        raise ValueError(f"{path} is not a {kind} of gpuot's" + f", but a {found}" * ours)
    if version > VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this gpuot reads up to {VERSION}: upgrade it"
        )
    return facts, arrays


@dataclass(frozen=True)
class SavedResult:
    """What `Result.save` kept. To use the plan of an entropic solve again, pass the `potentials`
    as `potentials_init`, which takes one iteration."""

    value: Any
    value_quad: Any
    potential_a: Array
    potential_b: Array
    factors: tuple[Array, Array, Array] | None
    sparse_plan: Any
    flow: Any
    history: list[Step]
    converged: bool
    status: str
    method: str
    backend: str
    reg: float | None
    tol: float
    marginal_error: float
    n_iter: int
    local: bool

    @property
    def potentials(self) -> tuple[Array, Array]:
        """Both."""
        return self.potential_a, self.potential_b


def load(path: PathLike) -> SavedResult:
    """Read what `Result.save` wrote. Arrays come back on the host."""
    from scipy.sparse import coo_array

    facts, arrays = read(path, "result")

    def matrices(name: str) -> Any:
        if f"{name}_masses" not in arrays:
            return arrays.get(name)
        (problems, rows, columns), masses = arrays[f"{name}_places"], arrays[f"{name}_masses"]
        count, *shape = arrays[f"{name}_shape"].tolist()
        found = [
            coo_array(
                (masses[problems == k], (rows[problems == k], columns[problems == k])), tuple(shape)
            ).tocsr()
            for k in range(count)
        ]
        return found if arrays["value"].ndim else found[0]

    value, quad = (arrays[name][()] if name in arrays else None for name in ("value", "value_quad"))
    factors = (arrays["U"], arrays["V"], arrays["g"]) if "U" in arrays else None
    history = [Step(int(k), reg, error) for k, reg, error in arrays["history"].tolist()]
    sides = arrays["potential_a"], arrays["potential_b"]
    return SavedResult(
        value,
        quad,
        *sides,
        factors,
        matrices("sparse_plan"),
        matrices("flow"),
        history,
        **{name: facts[name] for name in FACTS},
    )


def packed(name: str, value: Any) -> dict[str, Array]:
    """An array, or one or more sparse matrices, as plain arrays."""
    if not isinstance(value, list) and not hasattr(value, "tocoo"):
        return {name: on_host(value)}
    each = [matrix.tocoo() for matrix in (value if isinstance(value, list) else [value])]
    places = np.concatenate([[np.full(m.nnz, k), m.row, m.col] for k, m in enumerate(each)], axis=1)
    return {
        f"{name}_places": places,
        f"{name}_masses": np.concatenate([m.data for m in each]),
        f"{name}_shape": np.array([len(each), *each[0].shape]),
    }


@dataclass
class Checkpoint:
    """Keeps a solve's column potential. It spends about a twentieth of the time on that at most."""

    path: Path
    problem: str  # a digest
    _due: float = field(default_factory=lambda: time.monotonic() + SHORTEST_WAIT)

    @classmethod
    def of(cls, path: PathLike, *parts: Any) -> "Checkpoint":
        """For the problem that these host arrays and settings describe."""
        if not Path(path).absolute().parent.is_dir():
            raise ValueError(
                f"checkpoint is in the folder {Path(path).parent}, which does not exist"
            )
        digest = hashlib.sha256()
        for part in parts:
            digest.update(
                np.float32(part).tobytes() if isinstance(part, np.ndarray) else repr(part).encode()
            )
        return cls(Path(path), digest.hexdigest())

    def restore(self) -> tuple[Array, float] | None:
        """The potential and its `eps`, if there is a file."""
        if not self.path.exists():
            return None
        facts, arrays = read(self.path, "checkpoint")
        if facts["problem"] != self.problem:
            raise ValueError(
                f"{self.path} is the checkpoint of another problem: delete it, or name another file"
            )
        return arrays["g"], facts["eps"]

    def __call__(self, g: Array, eps: float, *, last: bool = False) -> None:
        """Write it, if that is due."""
        if (start := time.monotonic()) >= self._due or last:
            write(self.path, "checkpoint", {"problem": self.problem, "eps": eps}, {"g": on_host(g)})
            self._due = time.monotonic() + max(
                SHORTEST_WAIT, WAIT_PER_WRITE * (time.monotonic() - start)
            )
