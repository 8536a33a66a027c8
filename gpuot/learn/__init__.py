"""Fitting with transport: measures, costs, and Gaussian posteriors. Parameters live on the host."""

from gpuot.learn.fitting import Fit, fit_measure, inverse_transport, learn_metric
from gpuot.learn.variational import Posterior, fit_gaussian

__all__ = ["Fit", "Posterior", "fit_gaussian", "fit_measure", "inverse_transport", "learn_metric"]
