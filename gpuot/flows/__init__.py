"""Wasserstein gradient flows of energies that add up, as in `Entropy() + Potential(V)`."""

from gpuot.flows.energies import Congestion, Distance, Energy, Entropy, Interaction, Potential
from gpuot.flows.steps import jko, particles

__all__ = [
    "Congestion",
    "Distance",
    "Energy",
    "Entropy",
    "Interaction",
    "Potential",
    "jko",
    "particles",
]
