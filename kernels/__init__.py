"""Array primitives. `cpu` and `cuda` export the same names and return the same integers."""
