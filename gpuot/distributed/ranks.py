"""The ranks of a job, and collectives that no rank can be left waiting in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuot.backends import load_backend
from gpuot.backends.costs import Array
from gpuot.backends.protocol import BackendError

RAISED_AS_THEY_ARE = (ValueError, TypeError, MemoryError, BackendError, KeyboardInterrupt)


@dataclass
class Ranks:
    """Before each collective, all say whether they are well. One that has failed says so."""

    comm: Any
    collectives: int = 0
    bytes_sent: int = 0
    _told: bool = False

    @classmethod
    def of(cls, comm: Any) -> "Ranks":
        """By default, of the whole job."""
        try:
            from mpi4py import MPI
        except ImportError as error:
            raise ImportError(
                "gpuot.distributed needs mpi4py: in gpuot's folder, run pip install '.[mpi]'"
            ) from error
        return cls(MPI.COMM_WORLD if comm is None else comm)

    def _agree(self, error: BaseException | None = None) -> None:
        failures = np.array([error is not None], np.int64)
        self.comm.Allreduce(failures.copy(), failures)
        self.collectives += 1
        if not failures[0]:
            return
        self._told = True
        kind = next((each for each in RAISED_AS_THEY_ARE if isinstance(error, each)), RuntimeError)
        text = str(error) if kind is not RuntimeError else repr(error)
        reports = self.comm.allgather(
            None if error is None else (kind, f"on rank {self.comm.rank}: {text}")
        )
        kind, message = next(filter(None, reports))
        raise kind(message) from error

    @contextmanager
    def together(self) -> Iterator[None]:
        """An exception on any rank is raised on all."""
        try:
            yield
        except BaseException as error:
            if self._told:
                raise
            self._agree(error)
        self._agree()

    def gather(self, item: Any) -> list[Any]:
        """Every rank's Python object."""
        import pickle

        packed = pickle.dumps(item)  # first, since it may fail
        self._agree()
        self.collectives, self.bytes_sent = self.collectives + 1, self.bytes_sent + len(packed)
        return list(map(pickle.loads, self.comm.allgather(packed)))

    def joined(self, own: Array, counts: Array) -> Array:
        """Every rank's float64 host array, joined along the first axis."""
        own, whole = np.ascontiguousarray(own), np.empty((counts.sum(), *own.shape[1:]))
        self._agree()
        self.collectives, self.bytes_sent = self.collectives + 1, self.bytes_sent + own.nbytes
        self.comm.Allgatherv(own, (whole, counts * (whole.size // len(whole))))
        return whole

    def reduced(self, own: Array, operation: str) -> Array:
        """The `"SUM"` or the `"MIN"` of every rank's float64 host array."""
        from mpi4py import MPI

        own, whole = np.ascontiguousarray(own), np.empty(own.shape)
        self._agree()
        self.collectives, self.bytes_sent = self.collectives + 1, self.bytes_sent + own.nbytes
        self.comm.Allreduce(own, whole, getattr(MPI, operation))
        return whole

    def take_hardware(self, backend: str | None) -> str:
        """A GPU of this machine, in turn, or else a share of its cores. Returns the backend."""
        import platform

        from gpuot import threads

        cores = (
            os.sched_getaffinity(0)
            if hasattr(os, "sched_getaffinity")
            else set(range(os.cpu_count() or 1))
        )
        everyone = self.gather((platform.node(), cores))
        local = [rank for rank, (node, _) in enumerate(everyone) if node == platform.node()]
        if "NUMBA_NUM_THREADS" not in os.environ:
            threads.THREADS = max(
                1, len(cores) // sum(bool(cores & everyone[rank][1]) for rank in local)
            )
        try:
            device: Any = load_backend("cupy") if backend in (None, "cupy") else None
        except BackendError:
            if backend is not None:
                raise
            device = None
        # Ranks that computed differently could disagree on when to stop.
        if not all(self.gather(device is not None)):
            return backend or "numba"
        device.cupy.cuda.Device(
            local.index(self.comm.rank) % device.cupy.cuda.runtime.getDeviceCount()
        ).use()
        return "cupy"
