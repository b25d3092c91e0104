"""Launch parameters. They affect speed, and results only by rounding. `bench/gpu_check.py` sweeps them."""

from dataclasses import dataclass


@dataclass
class Tuning:
    threads: int = 256  # per block; a power of two from 64 to 256
    unroll: int = 4  # loads in flight per thread, in memory-bound kernels
    blocks_per_multiprocessor: int = 8  # in grid-stride kernels
    histogram_threads: int = 1024  # its shared memory may allow only one resident block
    rbf_row_registers: int = 64  # registers per thread for rows
    fused_warps: int = 4  # minimum per block of the fused E step
    upload_bytes: int = 1 << 27  # maximum per host-to-device transfer
    packing_threads: int = 4  # one core cannot fill pinned memory at the bus's bandwidth
    block_rows: int = 1 << 30  # maximum; CuPy's sorts and sums are slow or wrong from 2^31 items


tuning = Tuning()
