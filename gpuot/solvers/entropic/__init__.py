"""Entropic transport: generalised Sinkhorn, and what can be done with its plan."""
