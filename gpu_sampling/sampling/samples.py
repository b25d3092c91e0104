"""The public sampling API: `sample`, `Grid`, and the `Sample` that they return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from gpu_sampling.backends.types import Array, CellCounts, CountingMethod
from gpu_sampling.execution import open_pool
from gpu_sampling.execution.arguments import validate_count, validate_rows
from gpu_sampling.execution.pool import make_in_place_pool
from gpu_sampling.io.options import ReadOptions
from gpu_sampling.preprocessing.inputs import open_input
from gpu_sampling.sampling.box import BoxGrid
from gpu_sampling.sampling.counts import merge_counts
from gpu_sampling.sampling.draw import DrawResult
from gpu_sampling.sampling.methods import draw_sample, fit_grid
from gpu_sampling.utils.errors import InputError
from gpu_sampling.utils.randomness import RandomState, make_stream, resolve_seed

_NO_ROWS = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Sample:
    """The rows that `gs.sample` or `Grid.sample` drew.

    Attributes
    ----------
    indices : (n,) array
        Row positions, in draw order.
    probabilities : (n,) array
        The sum of y / probabilities is an unbiased estimate of y's total over the rows not excluded.
    device : str
        The back end that drew them.
    index : pandas Index or None
        The rows' index labels, if the input is a pandas frame.

    Examples
    --------
    >>> picked = gs.sample(np.ones((1000, 2)), 100, "srs")
    >>> round((1 / picked.probabilities).sum())
    1000
    """

    indices: Array
    probabilities: Array
    device: str
    index: Any = None

    def __len__(self) -> int:
        return len(self.indices)


class Grid:
    """A grid fitted to a pool, to inspect and to draw from any number of times.

    Parameters
    ----------
    X : array, data frame, Dask collection or file paths
        It must not change while the grid is in use.
    method, device, counting, features, ignore, options
        As in `gs.sample`.

    Examples
    --------
    >>> grid = gs.Grid(gs.paper_pool(10_000)[0], "2rs")
    >>> grid.divisions, int(grid.counts.sum()), len(grid.sample(100))
    (10, 10000, 100)
    """

    def __init__(
        self,
        X: Any,
        method: str = "adaptive",
        *,
        device: str = "auto",
        counting: CountingMethod = "auto",
        features: Sequence[str] | None = None,
        ignore: Sequence[str] | None = None,
        options: ReadOptions | None = None,
    ) -> None:
        if counting not in get_args(CountingMethod.__value__):
            raise InputError(f"counting must be 'auto', 'sort', 'histogram' or 'hash'; got {counting!r}.")
        self.method = method
        self._input = open_input(X, options=options, features=features, ignore=ignore)
        pool = open_pool(self._input.source, device)
        self._pool = make_in_place_pool(pool) if method == "2rs" else pool
        self._grid = fit_grid(self._pool, method)
        self._counting = counting
        self._count_tables: Sequence[CellCounts] = ()

    def sample(self, n: int, *, random_state: RandomState = None, exclude: Any = None) -> Sample:
        """Draw a `Sample` of distinct rows. With the same seed, a smaller one is a prefix of a larger one.

        Parameters
        ----------
        n, random_state, exclude
            As in `gs.sample`.
        """
        pool = self._pool
        excluded = _NO_ROWS if exclude is None else np.unique(validate_rows(exclude, pool.n_rows, "exclude"))
        if validate_count(n) > pool.n_rows - len(excluded):
            detail = f", of which {len(excluded):,} are excluded" if len(excluded) else ""
            raise InputError(f"Cannot draw {n:,} rows from a pool of {pool.n_rows:,}{detail}.")
        rows, probabilities, *_ = self._draw_sample(int(n), resolve_seed(random_state), excluded)
        index = None if self._input.index is None else self._input.index[rows]
        rows, probabilities = pool.to_input_device(rows), pool.to_input_device(probabilities)
        return Sample(rows, probabilities, pool.device_used, index)

    @property
    def cells(self) -> np.ndarray:
        """The occupied cells' keys, ascending."""
        return self._count_cells().keys

    @property
    def counts(self) -> np.ndarray:
        """The number of rows in each of `cells`."""
        return self._count_cells().counts

    @property
    def coordinates(self) -> np.ndarray:
        """The coordinates of each of `cells` along the grid's axes."""
        return self._grid.compute_coordinates(self.cells)

    @property
    def divisions(self) -> int | None:
        """The paper's H: the number of intervals per axis for "2rs", or None for the other methods."""
        return self._grid.box.divisions if isinstance(self._grid, BoxGrid) else None

    def row_cells(self) -> Array:
        """The key of each row's cell."""
        return self._pool.map_rows(self._grid.compute_keys)

    def _count_cells(self) -> CellCounts:
        if not self._count_tables:
            self._draw_sample(0, 0, _NO_ROWS)  # stores the count tables
        self._count_tables = [merge_counts(self._count_tables)]
        return self._count_tables[0]

    def _draw_sample(self, n: int, seed: int, excluded: np.ndarray) -> DrawResult:
        stream = make_stream(seed, "sample", excluded)
        result = draw_sample(self._pool, self._grid, n, stream, excluded, self._counting)
        if not len(excluded) and not self._count_tables:
            self._count_tables = result.count_tables
        return result


def sample(
    X: Any,
    n: int,
    method: str = "adaptive",
    *,
    random_state: RandomState = None,
    device: str = "auto",
    exclude: Any = None,
    counting: CountingMethod = "auto",
    features: Sequence[str] | None = None,
    ignore: Sequence[str] | None = None,
    options: ReadOptions | None = None,
) -> Sample:
    """Choose `n` rows to label.

    Parameters
    ----------
    X : array, data frame, Dask collection or file paths
    n : int
    method : "adaptive", "2rs" or "srs"
        Two-stage sampling on a grid fitted to the data, or on Tagawa's grid; or simple random sampling.
    random_state : int, generator or None
    device : "auto", "cpu" or "cuda"
    exclude : row positions, a mask or None
        Rows that may not be drawn.
    counting : "auto", "sort", "histogram" or "hash"
        How the rows in each cell are counted. The sample is the same.
    features, ignore : column names or None
        The only columns of a table to use, and columns to exclude.
    options : ReadOptions or None
        How to parse a file whose format is ambiguous.

    Returns
    -------
    Sample
        The rows' positions and inclusion probabilities, on the GPU if `X` is.

    Examples
    --------
    >>> X, y = gs.paper_pool(10_000)
    >>> picked = gs.sample(X, 100, random_state=0)
    >>> bool(y[picked.indices].mean() > 3 * y.mean())
    True
    """
    validate_count(n)
    grid = Grid(
        X, method, device=device, counting=counting, features=features, ignore=ignore, options=options
    )
    return grid.sample(n, random_state=random_state, exclude=exclude)
