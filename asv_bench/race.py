"""Race gpuot against POT and OTT-JAX to a checked answer, and print a Markdown table."""

import argparse
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from benchmarks.workloads import WORKLOADS
from peers import peers_of

HERE = Path(__file__).resolve().parent
LONGEST = 60.0  # seconds for one solve

# These settings, where a machine has them, hold OpenBLAS to old and slow kernels.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if name not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
} | {"PYTHONPATH": str(HERE.parent)}


def peer_environment(python):
    """POT has no build for gpuot's Python, so the peers get an environment of their own."""
    folder = HERE / ".venv-peers"
    if not folder.exists():
        subprocess.run([python, "-m", "venv", folder], check=True)
    install = [
        folder / "bin" / "python",
        "-m",
        "pip",
        "install",
        "-qr",
        HERE / "peers" / "requirements.txt",
    ]
    subprocess.run(install, check=True, stdout=sys.stderr)
    return folder / "bin" / "python"


def run(python, file, name, limit):
    """A contender's time and cost, or None if it gave no checked answer within the limit."""
    command = [python, HERE / "contenders.py", file, name, str(limit)]
    done = subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.PIPE, check=False)
    if done.returncode == -signal.SIGALRM:
        print(f"  {name}: over {limit:.3g} s", file=sys.stderr)
        return None
    done.check_returncode()
    seconds, error, cost = json.loads(done.stdout.splitlines()[-1])
    print(
        f"  {name}: {_time(seconds) if seconds else 'missed'}, error {error:.1e}", file=sys.stderr
    )
    return seconds and (seconds, cost)


def _time(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def row(name, seed, peers_python):
    """One line of the table."""
    description, target, make = WORKLOADS[name]
    print(description, file=sys.stderr)
    try:
        work = make(np.random.default_rng(seed))
    except FileNotFoundError as error:
        return f"| {description} | skipped: no {Path(error.filename).name} | | | {target}x |"
    times, costs = {}, {}
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(work))
        for peer in peers_of(work):
            limit = min([LONGEST, *(1.2 * seconds + 0.2 for seconds in times.values())])
            if finished := run(
                peers_python, file.name, peer, LONGEST if hasattr(work, "cost") else limit
            ):
                times[peer], costs[peer] = finished
        ours, cost = run(sys.executable, file.name, "gpuot", LONGEST) or (None, None)
    if ours is None or not times:
        figures = f"none in {LONGEST:g} s | {_time(ours)}" if ours else "| missed"
        return f"| {description} | {figures} | | {target}x |"
    best = min(times, key=times.get)
    figures = f"{best}, {_time(times[best])} | {_time(ours)} | {times[best] / ours:.1f}x"
    if cost is not None:
        description += f" (at {cost / min(costs.values()):.1%} of the peers' best cost)"
    return f"| {description} | {figures} | {target}x |"


def main():
    """Run the race."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="all by default")
    parser.add_argument("--seed", type=int, default=0, help="draws other inputs")
    parser.add_argument("--peer-python", default="python3.14", help="builds the peers' environment")
    arguments = parser.parse_args()
    python = peer_environment(arguments.peer_python)
    print("| Work | Fastest peer | gpuot | Lead | Target |\n|---|---|---|---|---|")
    for name in arguments.workloads or WORKLOADS:
        print(row(name, arguments.seed, python), flush=True)


if __name__ == "__main__":
    main()
