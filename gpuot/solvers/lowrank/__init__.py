"""Low-rank couplings, by Riemannian optimisation (Jawanpuria and Mishra)."""
