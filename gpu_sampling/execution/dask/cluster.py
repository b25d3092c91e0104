"""Connecting to a Dask cluster. Importing this module does not import Dask."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from gpu_sampling.utils.errors import InputError

MAX_GATHERED_VALUES = 20_000_000  # the limit on values fetched from a collection to the client

_CONNECT_TIMEOUT_SECONDS = 5

_client: ContextVar[tuple[Any, int]] = ContextVar("client", default=(None, 0))  # and its process ID

log = logging.getLogger("gpu_sampling")


@contextmanager
def connected(address: Any) -> Iterator[Any]:
    """Within this context, scans of files and Dask collections run on the cluster at `address`.

    The workers read the files themselves, so they must see them at the same paths.

    Parameters
    ----------
    address : str, Dask cluster or Dask client
        A scheduler address has the form "tcp://10.0.0.1:8786". A cluster or client is left running.

    Returns
    -------
    A context manager that yields the client.

    Examples
    --------
    >>> from distributed import LocalCluster
    >>> np.save("pool.npy", gs.paper_pool()[0])
    >>> with LocalCluster(processes=False, dashboard_address=None) as cluster, gs.connected(cluster):
    ...     len(gs.sample("pool.npy", 10))
    10
    """
    with _open_client(address) as client, client.as_current():
        if not client.nthreads():
            log.warning("The scheduler at %s has no workers yet. Waiting for one.", client.scheduler.address)
        token = _client.set((client, os.getpid()))
        try:
            yield client
        finally:
            _client.reset(token)


def get_connected_client() -> Any:
    """Return the client of the enclosing `connected` context, or None. A forked child cannot use it."""
    client, pid = _client.get()
    return client if pid == os.getpid() else None


def is_collection(data: Any) -> bool:
    """Whether `data` is a Dask array, data frame or series."""
    return hasattr(type(data), "__dask_graph__") and hasattr(type(data), "to_delayed")


@contextmanager
def translate_missing_file_errors() -> Iterator[None]:
    """Explain a missing file on a worker. The client has opened it, so it is on an unshared disk."""
    try:
        yield
    except InputError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
        raise InputError(
            f"A worker cannot find a file: {error.__cause__}. Workers read the pool themselves, so every "
            "machine must see it at the same path. Text files and workbooks also have a parsed copy in the "
            "job directory, or else under TMPDIR: put that on a shared disk too, or use Parquet."
        ) from None


def _open_client(address: Any) -> Any:
    try:
        from distributed import Client
        from distributed.comm import get_address_host_port
    except ImportError as error:
        raise InputError(
            "Running on a cluster needs Dask, which is not installed: pip install 'gpu_sampling[dask]'."
        ) from error
    if isinstance(address, Client):
        return nullcontext(address)
    if address is None or address == "":  # Dask would start a local cluster
        raise InputError("The scheduler address is empty. Expected an address such as tcp://10.0.0.1:8786.")
    try:
        if isinstance(address, str) and not address.startswith("inproc"):
            get_address_host_port(address)  # a Client with a malformed address hangs at interpreter exit
        return Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot connect to a Dask scheduler at {address}: {str(error).rstrip('.')}. "
            "Use the address that `dask scheduler` prints, such as tcp://10.0.0.1:8786."
        ) from error
