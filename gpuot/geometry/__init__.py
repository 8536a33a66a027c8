"""Geometries: a cost as an operator, so that solvers never see how it is stored."""
