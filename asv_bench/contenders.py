"""One contender on one workload, in its own process: `contenders.py FILE NAME SECONDS`.

A contender takes the work and a stopping threshold, compiles whatever it needs, and returns the
call to time and a function that turns that call's output into what `work.error` checks. Its
threshold is lowered until the answer passes, so each is timed at the loosest setting that counts.
"""

import json
import pickle
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from peers import peers_of

LADDER = [4 / 2**rung for rung in range(14)]


def gpuot(work, threshold):
    """With its defaults, at the tolerance itself."""
    work.solve()
    return work.solve, work.answer


def _timed(call, limit):
    signal.setitimer(signal.ITIMER_REAL, limit)  # its default action ends the process
    start = time.perf_counter()
    output = call()
    seconds = time.perf_counter() - start
    signal.setitimer(signal.ITIMER_REAL, 0)
    return seconds, output


def race(work, contender, limit):
    """The best time to an answer that passes the check, its error, and any cost to compare."""
    last_error = np.inf
    for rung in LADDER:
        call, answer = contender(work, rung * work.tol)
        seconds, output = _timed(call, limit)
        error = float(work.error(*answer(output)))
        if error <= work.tol:
            repeats = min(max(int(3 / seconds), 1), 200)
            cost = float(work.cost(*answer(output))) if hasattr(work, "cost") else None
            return min(seconds, *(_timed(call, 0)[0] for _ in range(repeats))), error, cost
        if (
            not error < 0.1 or error == last_error > 16 * work.tol or hasattr(work, "cost")
        ):  # no threshold is to blame
            break
        last_error = error
    return None, error, None


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    file, name, limit = sys.argv[1:]
    work = pickle.loads(Path(file).read_bytes())
    print(json.dumps(race(work, peers_of(work).get(name, gpuot), float(limit))))
