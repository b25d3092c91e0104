"""Scans. A scan of a pool is a function per block and a merge, run on threads, a GPU or Dask."""

from gpu_sampling.execution.block import Block
from gpu_sampling.execution.pool import Pool, open_pool

__all__ = ["Block", "Pool", "open_pool"]
