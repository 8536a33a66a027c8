import os
import subprocess
import sys
from pathlib import Path

import pytest

LOOPBACK = {
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "MPIR_CVAR_NOLOCAL": "1",
}


@pytest.mark.parametrize("ranks", [2, 3])
def test_real_ranks_on_loopback_match_the_serial_answer(ranks):
    here = Path(__file__).parent
    command = [
        Path(sys.executable).with_name("mpiexec"),
        "-n",
        str(ranks),
        sys.executable,
        here / "mpi_job.py",
    ]
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(here.parent)}
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    assert (done.returncode, done.stdout.count("done")) == (0, ranks), done.stderr
