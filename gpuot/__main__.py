"""`python -m gpuot`."""

from gpuot.cli import main

main()
