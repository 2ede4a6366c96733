"""Nonlinear least squares: records a function of residuals, and derives its Jacobian."""
