"""Runs work in this process or on Dask workers, and lets those workers sum arrays."""
