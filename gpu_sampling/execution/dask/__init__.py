"""Scans on Dask workers."""
