"""L-BFGS-B, and the linear models that are fitted with it."""
