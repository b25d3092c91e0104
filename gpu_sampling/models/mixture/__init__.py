"""The Gaussian mixture: its estimator, EM, and the fitted model."""
