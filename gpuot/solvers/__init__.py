"""Solvers, written against geometries and never against a particular backend."""
