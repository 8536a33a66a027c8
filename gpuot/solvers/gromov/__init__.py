"""Gromov-Wasserstein with a full plan."""
