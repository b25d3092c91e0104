"""The tail set: the rows of the whole pool that exploration queries when positives are very rare."""

from typing import NamedTuple

import numpy as np

from gpu_sampling.backends import cpu
from gpu_sampling.execution import Pool
from gpu_sampling.models.svm.kernel import compute_squared_distances
from gpu_sampling.preprocessing.scaling import RobustScaler
from gpu_sampling.training.tail_scan import TailScan, find_extreme_rows
from gpu_sampling.utils.randomness import make_generator

_N_NEIGHBOURS, _CELL_ROWS, _MAX_TILE_ROWS, _N_STRATA, _KEPT_ROWS = 4, 160, 512, 64, 500
_MIN_RADIUS_RATIO = 0.5  # to rows of equal log density; it limits the edge of a poorly fitted cluster


class TailSet(NamedTuple):
    extreme_rows: np.ndarray
    isolated_rows: np.ndarray  # by descending radius
    peak_rows: np.ndarray
    peak_scales: np.ndarray  # their radii, reduced where those are smaller than the log density predicts

    @property
    def rows(self) -> np.ndarray:
        return np.concatenate(self[:3])


def find_tail_set(pool: Pool, sample: np.ndarray, scaling: RobustScaler, seed: int) -> TailSet:
    """Scan `pool`. `sample` is the unscaled features of a shuffled uniform sample of it."""
    scan = TailScan(sample, pool.n_rows, scaling, seed)
    rows, values = scan.select_rows(*pool.reduce_blocks(scan.filter_block, scan.merge_rows))
    if not len(rows):
        return TailSet(rows, rows, rows, rows)
    order = make_generator(seed, "tail").permutation(len(rows))
    rows, features = rows[order], scaling.transform(values[order], cpu)
    radii, separations = _measure_neighbourhoods(features)
    scales = radii.astype(np.float64)
    by_density = np.argsort(scan.mixtures[0].compute_log_density(features, cpu), kind="stable")
    for stratum in np.array_split(by_density, min(_N_STRATA, len(rows))):
        scales[stratum] *= (radii[stratum] / np.median(radii[stratum])).clip(_MIN_RADIUS_RATIO) ** 2
    isolated, peaks = (np.argsort(-key, kind="stable")[:_KEPT_ROWS] for key in (radii, separations / scales))
    return TailSet(rows[find_extreme_rows(features, scan.bounds)], rows[isolated], rows[peaks], scales[peaks])


def _measure_neighbourhoods(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each shuffled row's radius and separation, both squared, searching only its Voronoi cell.

    The radius is the k-nearest-neighbour distance. The separation is the distance to the nearest row with a
    smaller radius, so a density peak has a separation of many radii. A few rows from outside the cell bound
    the radius in a nearly empty one.
    """
    centres = features[: 1 + len(features) // _CELL_ROWS]
    cells = compute_squared_distances(features, centres).argmin(axis=1)
    radii, separations = np.zeros((2, len(features)), np.float32)
    for members in (np.flatnonzero(cells == cell) for cell in range(len(centres))):
        for tile in np.array_split(members, 1 + len(members) // _MAX_TILE_ROWS):
            distances = compute_squared_distances(features[tile], np.vstack([features[tile], features[-32:]]))
            radii[tile] = np.sort(distances, axis=1)[:, : _N_NEIGHBOURS + 1][:, -1]
            ranks = radii[tile].argsort(kind="stable").argsort().astype(np.int16)
            is_denser, within = ranks < ranks[:, None], distances[:, : len(tile)]
            separations[tile] = np.where(is_denser, within, np.inf).min(axis=1, initial=np.inf)
    return radii + 0.02 * np.median(radii) + 1e-8, separations
