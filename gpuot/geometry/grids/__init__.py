"""Costs between the cells of a regular grid that depend only on the displacement."""
