"""The benchmarks of gpu_check.py. Each section yields a table's header, then its rows.

`row_divisor` divides the number of rows. Results are compared before they are timed.
"""

import importlib.util
import math
import tempfile
import time
import warnings
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import cupy
import cupyx
import gpu_baselines as baselines
import gpu_job
import numpy as np

import gpu_sampling as gs
from gpu_sampling.backends import load_cuda_backend
from gpu_sampling.backends.cuda.tuning import tuning
from gpu_sampling.backends.hashing import compute_splitmix64
from gpu_sampling.backends.types import N_BINS, Trees
from gpu_sampling.execution.feature_batch import FeatureBatch
from gpu_sampling.job.job import get_context
from gpu_sampling.models.mixture.model import Mixture
from gpu_sampling.preprocessing.scaling import RobustScaler
from gpu_sampling.sampling.box import compute_divisions, make_box
from gpu_sampling.utils.randomness import RandomStream

REPEATS = 5
N_SUPPORT_VECTORS, N_COMPONENTS, SAMPLE_SIZE = 400, 4, 1000
N_TREES, TREE_DEPTH = 100, 8

SWEEP = {
    "threads": ((64, 128, 256), ("2RS", "RBF")),
    "unroll": ((1, 2, 4, 8), ("2RS",)),
    "blocks_per_multiprocessor": ((2, 4, 8, 16, 32), ("2RS", "EM")),
    "histogram_threads": ((256, 512, 1024), ("2RS",)),
    "rbf_row_registers": ((32, 64, 96, 128), ("RBF",)),
    "fused_warps": ((4, 8), ("EM",)),
}


def measure_milliseconds(function):
    """Return the minimum wall time after a warm-up call. Repeats stop once the total reaches 2 s."""
    times = []
    while len(times) <= REPEATS and (len(times) < 2 or sum(times) < 2000):
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        function()
        cupy.cuda.Device().synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return min(times[1:])


def generate_rows(n_rows, n_columns, row_divisor, dtype=np.float32, concentrated=False):
    """Uniform on [0, 1). If `concentrated`, 99 rows in 100 are in one corner cell."""
    baselines.free_cached_memory()
    X = cupy.empty((max(2 * SAMPLE_SIZE, int(n_rows) // row_divisor), n_columns), dtype)
    generator = cupy.random.default_rng(0)
    for start in range(0, len(X), baselines.CHUNK_ROWS):
        chunk = X[start : start + baselines.CHUNK_ROWS]
        chunk[...] = generator.random(chunk.shape, dtype=dtype)
    if concentrated:
        X *= 0.01
        X[::100] *= 100
    return X


def fit_svc(n_columns, estimator=gs.SVC, **options):
    """Random labels make every training row a support vector."""
    rows = np.random.default_rng(0).random((N_SUPPORT_VECTORS, n_columns), np.float32)
    model = estimator(C=0.1, gamma=1 / n_columns, **options).fit(rows, np.arange(N_SUPPORT_VECTORS) % 2)
    assert len(model.support_) == N_SUPPORT_VECTORS
    return model


def make_cuda_svc(n_columns):
    return fit_svc(n_columns, device="cpu").set_params(device="cuda")


def make_initial_mixture(n_columns):
    means = np.random.default_rng(0).uniform(0.3, 0.7, (N_COMPONENTS, n_columns))
    return Mixture(
        np.full(N_COMPONENTS, 1 / N_COMPONENTS), means, np.stack([np.eye(n_columns) / 8] * N_COMPONENTS)
    )


def make_complete_trees(n_columns):
    """Every leaf is at the same depth, which suits the baselines best."""
    rng = np.random.default_rng(0)
    n_nodes = N_TREES * (2 ** (TREE_DEPTH + 1) - 1)
    columns = rng.integers(n_columns, size=n_nodes, dtype=np.int32)
    columns[-N_TREES * 2**TREE_DEPTH :] = -1
    return Trees(N_TREES, columns, rng.random(n_nodes, np.float32).astype(np.float64))


def run_em_iteration(X):
    start = make_initial_mixture(X.shape[1])
    initial_parameters = {"weights_init": start.weights, "means_init": start.means}
    model = gs.GaussianMixture(
        N_COMPONENTS,
        max_iter=1,
        precisions_init=np.linalg.inv(start.covariances),
        device="cuda",
        **initial_parameters,
    )
    with warnings.catch_warnings(action="ignore"):  # one iteration does not converge
        return model.fit(X).means_


def draw_sample(X, method="2rs"):
    return gs.sample(X, SAMPLE_SIZE, method=method, random_state=0, device="cuda").indices


def _to_host(result):
    return np.asarray(
        result.cpu() if hasattr(result, "cpu") else load_cuda_backend().to_host(result), np.float64
    )


def _assert_scores_close(actual, expected):
    """Compare centred scores: with every dual coefficient at its bound, the intercept is not unique."""
    actual, expected = (_to_host(array[:: max(1, len(array) // 9973)]) for array in (actual, expected))
    np.testing.assert_allclose(actual - actual.mean(), expected - expected.mean(), atol=2e-4, equal_nan=False)


def _assert_means_close(actual, expected):
    np.testing.assert_allclose(actual, _to_host(expected), atol=1e-3, equal_nan=False)


def _assert_values_close(actual, expected):
    actual, expected = (
        _to_host(array.ravel()[:: 1 + math.prod(array.shape) // 9973]) for array in (actual, expected)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=False)


def _assert_samples_similar(X, actual, expected):
    """Compare the samples' means. On concentrated rows a uniform sample would fail this."""
    actual, expected = (np.unique(_to_host(rows).astype(np.int64)) for rows in (actual, expected))
    assert len(actual) == len(expected) == SAMPLE_SIZE
    np.testing.assert_allclose(
        *(X[cupy.asarray(rows)].get().mean() for rows in (actual, expected)), atol=0.05
    )


def _compare_with_peers(name, X, function, peers, assert_close, target_ms=None, target_ratio=None):
    result = function(X)
    time_ms = measure_milliseconds(partial(function, X))
    times = {}
    for peer, baseline in peers.items():
        if importlib.util.find_spec(peer):
            baselines.free_cached_memory()
            assert_close(result, baseline(X))
            times[peer] = measure_milliseconds(partial(baseline, X))
    ratio = min(times[peer] for peer in times if peer != "cuml") / time_ms
    outcomes = [
        f"{target_ms} ms: {_format_outcome(time_ms <= target_ms)}" if target_ms else "",
        f"{target_ratio}×: {_format_outcome(ratio >= target_ratio)}" if target_ratio else "",
    ]
    peer_times = ", ".join(f"{peer} {peer_ms:.1f}" for peer, peer_ms in times.items())
    return name, _format_shape(X), f"{time_ms:.2f}", peer_times, f"{ratio:.1f}×", *outcomes


def _format_outcome(is_met):
    return "met" if is_met else "MISSED"


def _format_shape(X):
    return f"{X.shape[0]:,} × {X.shape[1]} {X.dtype}"


def _compare_sampling(name, X, *targets):
    peers = {"cupy": baselines.sample_with_cupy, "torch": baselines.sample_with_torch}
    peers = {peer: partial(baseline, n=SAMPLE_SIZE) for peer, baseline in peers.items()}
    return _compare_with_peers(name, X, draw_sample, peers, partial(_assert_samples_similar, X), *targets)


def _compare_scoring(X, *targets):
    model = make_cuda_svc(X.shape[1])
    peers = {
        "cupy": partial(baselines.score_with_cupy, model=model),
        "torch": partial(baselines.score_with_torch, model=model),
    }
    if importlib.util.find_spec("cuml"):
        from cuml.svm import SVC

        peers["cuml"] = fit_svc(X.shape[1], SVC).decision_function
    return _compare_with_peers(
        "RBF scoring", X, model.decision_function, peers, _assert_scores_close, *targets
    )


def _compare_em(X, *targets):
    peers = {"cupy": baselines.run_em_with_cupy, "torch": baselines.run_em_with_torch}
    peers = {
        peer: partial(baseline, gaussians=make_initial_mixture(X.shape[1]).gaussians)
        for peer, baseline in peers.items()
    }
    return _compare_with_peers("one EM iteration", X, run_em_iteration, peers, _assert_means_close, *targets)


_COMPARISON_HEADER = (
    "workload",
    "rows",
    "ms",
    "peers, ms",
    "speedup over CuPy and PyTorch",
    "time target",
    "ratio target",
)


def _compute_labels(rows):
    """Label a row 1 if its first two columns exceed 0.9, which holds for 1% of uniform rows."""
    return np.asarray((rows[:, 0] > 0.9) & (rows[:, 1] > 0.9), np.int8)


def benchmark_default_path(row_divisor):
    """The adaptive draw, a round and the ensemble's scores, on resident rows"""
    yield "workload", "rows", "ms", "time target"
    X = generate_rows(1e9, 4, row_divisor)
    job = gs.Job(X, random_state=0, device="cuda")
    job.learn(np.arange(400), _compute_labels(X[:400].get()))
    detector, labelled = job.detector, np.arange(400)
    first_stage = detector.scorer.first_stage  # a round's scan uses only the first stage
    scan_first_stage = partial(
        first_stage.find_nearest_rows, get_context(job).pool, 0, SAMPLE_SIZE, labelled, distinct=True
    )

    def run_round():
        rows = job.pick(20)
        job.learn(rows, _compute_labels(X[rows].get()))

    for name, function, target_ms in (
        ("adaptive draw", partial(draw_sample, X, "adaptive"), 25),
        (f"a round's scan, {len(first_stage.model.support)} support vectors", scan_first_stage, 40),
        ("the first stage's scores", partial(get_context(job).pool.map_rows, first_stage.score_block), None),
        ("the ensemble's scores", partial(detector.decision_function, X), None),
        ("out-of-distribution detection", partial(detector.in_range, X), None),
        ("the top rows of the stored scores", partial(job.suspects, 40), None),
        ("a complete round", run_round, None),
    ):
        time_ms = measure_milliseconds(function)
        outcome = (
            f"{target_ms} ms: {_format_outcome(time_ms <= target_ms)}"
            if target_ms and row_divisor == 1
            else ""
        )
        yield name, _format_shape(X), f"{time_ms:.2f}", outcome


def benchmark_job(row_divisor):
    """A complete job, on the GPU and on the CPU"""
    X = generate_rows(2e7, 4, row_divisor)
    yield f"step, on {_format_shape(X)}", "GPU, ms", "CPU, ms", "agreement"
    on_host, mismatched_steps = X.get(), []
    for name, agrees, details, *seconds in gpu_job.compare_jobs(X, on_host, _compute_labels(on_host), {}):
        if not agrees:
            mismatched_steps.append(name)
        yield name, *(f"{1000 * duration:.0f}" for duration in seconds), details
    assert not mismatched_steps, f"The jobs differ in {mismatched_steps}."


def _generate_heavy_tailed_rows(n_rows, n_columns, row_divisor):
    """Return the rows and their labels. All columns but the first two have Pareto tails."""
    X = generate_rows(n_rows, n_columns, row_divisor)
    X[:, 2:] = (1.000001 - X[:, 2:]) ** -0.5
    return X, _compute_labels(X[:, :2].get())


def _time_job_and_scoring(source, y, device):
    """Return the seconds of a whole job, and of scoring its pool afterwards. The first call compiles."""
    from large_pools import measure_seconds, run_whole_job

    job = gs.Job(source, random_state=0, device=device)
    job_seconds, detector = measure_seconds(run_whole_job, job, y), job.detector
    return job_seconds, measure_seconds(lambda: _to_host(detector.decision_function(source)[:1]))


def benchmark_inputs(row_divisor):
    """A whole job and `decision_function`, on each type of input with heavy tails"""
    import pandas
    import pyarrow.csv
    import pyarrow.parquet

    yield "input", "rows", "GPU job, s", "GPU scores, s", "CPU job, s", "CPU scores, s"

    def compare_devices(name, X, y, gpu_source, cpu_source=None):
        seconds = _time_job_and_scoring(gpu_source, y, "cuda")
        cpu_seconds = () if cpu_source is None else _time_job_and_scoring(cpu_source, y, "cpu")
        return name, _format_shape(X), *(f"{value:.2f}" for value in (*seconds, *cpu_seconds))

    X, y = _generate_heavy_tailed_rows(1e8, 16, row_divisor)
    yield compare_devices("a device array, with compilation", X, y, X)
    on_host = X.get()
    yield compare_devices("a device array", X, y, X, on_host)
    X, y = (array[: max(2 * SAMPLE_SIZE, len(X) // 20)] for array in (on_host, y))
    frame = pandas.DataFrame(X).add_prefix("x")
    yield compare_devices("a pandas frame", X, y, frame, frame)
    with tempfile.TemporaryDirectory() as directory:
        for suffix, write_table in (("parquet", pyarrow.parquet.write_table), ("csv", pyarrow.csv.write_csv)):
            write_table(pyarrow.table(frame), path := f"{directory}/pool.{suffix}")
            yield compare_devices(f"a .{suffix} file", X, y, path, path)
    X, y = _generate_heavy_tailed_rows(1e9, 4, row_divisor)
    yield compare_devices("a device array; the job's target is 2 s", X, y, X)


def benchmark_targets(row_divisor):
    """The targets, on resident rows"""
    yield _COMPARISON_HEADER
    sampling, scoring, em = [(15, 10), (30, 4), (8, 5)] if row_divisor == 1 else [(), (), ()]
    yield _compare_scoring(generate_rows(1e8, 16, row_divisor), *scoring)
    yield _compare_em(generate_rows(1e8, 16, row_divisor), *em)
    yield _compare_sampling("2RS", generate_rows(1e9, 4, row_divisor), *sampling)


def benchmark_other_shapes(row_divisor):
    """Other shapes"""
    yield _COMPARISON_HEADER
    for n_rows, n_columns in ((1e8, 2), (1e7, 128), (2e6, 768)):
        yield _compare_scoring(generate_rows(n_rows, n_columns, row_divisor))
    for n_rows, n_columns in ((1e8, 2), (4e6, 128)):
        yield _compare_em(generate_rows(n_rows, n_columns, row_divisor))
    yield _compare_sampling("2RS", generate_rows(1e8, 2, row_divisor, np.float64))
    yield _compare_sampling("2RS, concentrated", generate_rows(2e8, 4, row_divisor, concentrated=True))
    for n_rows, n_columns in ((1e8, 16), (2e6, 768)):
        X = generate_rows(n_rows, n_columns, row_divisor)
        yield (
            "adaptive draw",
            _format_shape(X),
            f"{measure_milliseconds(partial(draw_sample, X, 'adaptive')):.2f}",
            *[""] * 4,
        )
        del X


def benchmark_second_stage(row_divisor):
    """The primitives of the ensemble's second stage, and of a job's other scans"""
    yield _COMPARISON_HEADER
    cuda, trees = load_cuda_backend(), make_complete_trees(16)
    X = generate_rows(2e7, 16, row_divisor)
    scaling = RobustScaler.fit(FeatureBatch(X[:SAMPLE_SIZE].get())).get_parameters(X)
    yield _compare_primitive("softsign scaling", X, cuda.scale_features, baselines.scale_features, scaling)
    yield _compare_primitive(
        "forest scores", X, cuda.compute_forest_scores, baselines.compute_forest_scores, trees
    )
    scores, bins = generate_rows(2e8, 1, row_divisor)[:, 0], np.arange(N_BINS, dtype=np.uint16)
    for name, rows, function in (
        ("row hashes", X, partial(cuda.hash_rows, X)),
        ("score bins", scores[:, None], partial(cuda.look_up_score_bins, scores, bins)),
    ):
        yield name, _format_shape(rows), f"{measure_milliseconds(function):.2f}", *[""] * 4
    for name, n_rows, n_columns in (("log densities", 2e7, 16), ("diagonal log densities", 4e6, 128)):
        X = generate_rows(n_rows, n_columns, row_divisor)
        gaussians = make_initial_mixture(n_columns).gaussians
        if n_columns > 16:
            gaussians = replace(gaussians, whiteners=gaussians.whiteners.diagonal(axis1=1, axis2=2).copy())
        yield _compare_primitive(
            name, X, cuda.compute_log_densities, baselines.compute_log_densities, gaussians
        )


def _compare_primitive(name, X, primitive, baseline, model):
    peers = {peer: partial(baselines.run_baseline, peer, baseline, model) for peer in ("cupy", "torch")}
    return _compare_with_peers(name, X, lambda X: primitive(X, model), peers, _assert_values_close)


def benchmark_sampling_steps(row_divisor):
    """The steps of 2RS, with sorting against the histogram"""
    yield "step", "rows", "uniform, ms", "GB/s", "concentrated, ms", "GB/s"
    uniform, concentrated = (
        list(_time_sampling_steps(generate_rows(1e9, 4, row_divisor, concentrated=is_concentrated)))
        for is_concentrated in (False, True)
    )
    for left, right in zip(uniform, concentrated, strict=True):
        yield *left, *right[2:]


def _time_sampling_steps(X):
    cuda = load_cuda_backend()
    box = make_box(*cuda.compute_column_bounds(X), compute_divisions(*X.shape))
    keys = cuda.compute_box_keys(X, box)
    cells = cuda.count_keys_by_histogram(keys, box.key_space)
    by_sorting = cuda.count_keys_by_sorting(keys)
    assert all(map(np.array_equal, cells, by_sorting))
    assert cells.counts.sum() == len(X)
    thresholds = (np.minimum(SAMPLE_SIZE / len(cells.keys) / cells.counts, 1) * (2**32 - 1)).astype(np.uint32)
    stream = RandomStream(*compute_splitmix64(0, np.arange(3)).tolist())
    for name, function, n_bytes in (
        ("column bounds", partial(cuda.compute_column_bounds, X), X.nbytes),
        ("cell keys", partial(cuda.compute_box_keys, X, box), X.nbytes + keys.nbytes),
        ("counting by histogram", partial(cuda.count_keys_by_histogram, keys, box.key_space), keys.nbytes),
        ("counting by hashing", partial(cuda.count_keys_by_hashing, keys), keys.nbytes),
        ("counting by sorting", partial(cuda.count_keys_by_sorting, keys), keys.nbytes),
        (
            "the draw's filter",
            partial(cuda.filter_candidates, keys, 0, stream, cells.keys, thresholds),
            keys.nbytes,
        ),
    ):
        time_ms = measure_milliseconds(function)
        yield name, _format_shape(X), f"{time_ms:.2f}", f"{n_bytes / time_ms / 1e6:.0f}"


def benchmark_host_input(row_divisor):
    """Rows on the host"""
    yield "workload", "rows", "transfer only, ms", "pinned, ms", "target", "pageable, ms"
    on_device = generate_rows(6e7, 16, row_divisor)
    pageable = on_device.get()
    pinned = cupyx.empty_pinned(on_device.shape, on_device.dtype)
    pinned[...] = pageable
    stream = cupy.cuda.Stream(non_blocking=True)
    copy_ms = measure_milliseconds(lambda: (on_device.set(pinned, stream=stream), stream.synchronize()))
    for name, function, n_columns, n_scans in (
        ("2RS", draw_sample, 4, 2),
        ("RBF scoring", make_cuda_svc(16).decision_function, 16, 1),
        ("one EM iteration", run_em_iteration, 16, 1),
    ):
        inputs = [X.reshape(-1, n_columns) for X in (pinned, pageable)]
        np.testing.assert_allclose(*map(function, inputs), rtol=1e-9, atol=1e-6, equal_nan=False)
        pinned_ms, pageable_ms = (measure_milliseconds(partial(function, X)) for X in inputs)
        ratio = pinned_ms / (n_scans * copy_ms)
        outcome = f"{ratio:.2f}× against 1.25×: {_format_outcome(ratio <= 1.25)}"
        yield (
            name,
            _format_shape(inputs[0]),
            f"{n_scans * copy_ms:.1f}",
            f"{pinned_ms:.1f}",
            outcome,
            f"{pageable_ms:.1f}",
        )


def sweep_launch_settings(row_divisor):
    """Launch settings, one at a time (* is the default)"""
    yield "setting", "workload", "value: ms"
    narrow, wide = generate_rows(1e9, 4, row_divisor), generate_rows(1e8, 16, row_divisor)
    workloads = {
        "2RS": partial(draw_sample, narrow),
        "RBF": partial(make_cuda_svc(16).decision_function, wide),
        "EM": partial(run_em_iteration, wide),
    }
    for setting, (values, names) in SWEEP.items():
        for name in names:
            yield (
                setting,
                name,
                ", ".join(_time_with_setting(setting, value, workloads[name]) for value in values),
            )


def _time_with_setting(setting, value, function):
    marker = "*" if getattr(tuning, setting) == value else ""
    with patch.multiple(tuning, **{setting: value}):
        return f"{value}{marker}: {measure_milliseconds(function):.2f}"


# The default code paths run first, because no section starts after gpu_check.TOTAL_TIMEOUT_SECONDS.
FIRST_SECTIONS = benchmark_default_path, benchmark_job, benchmark_inputs
LAST_SECTIONS = (
    benchmark_targets,
    benchmark_second_stage,
    benchmark_sampling_steps,
    benchmark_host_input,
    sweep_launch_settings,
    benchmark_other_shapes,
)
