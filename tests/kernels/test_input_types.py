"""Frames, files, Dask collections and other libraries' GPU arrays, with device="cuda" against "cpu"."""

from functools import partial

import numpy as np
import pytest
from kernel_cases import make_pool
from numpy.testing import assert_allclose, assert_array_equal

import gpu_sampling as gs
from gpu_sampling.backends import cpu

X, Y = make_pool()


def assert_same_job(X_input, reference, gather=cpu.to_host):
    job = gs.Job(X_input, random_state=0, device="cuda")
    expected = gs.Job(reference, random_state=0, device="cpu")
    for _ in range(2):
        rows = expected.pick(30)
        assert_array_equal(cpu.to_host(job.pick(30)), rows)
        job.learn(rows, Y[rows])
        expected.learn(rows, Y[rows])
    for method in ("decision_function", "in_range"):
        result = gather(getattr(job.detector, method)(X_input))
        assert_allclose(result, np.asarray(getattr(expected.detector, method)(reference)), atol=1e-3)


@pytest.mark.parametrize("input_type", ["frame", "csv", "parquet"])
def test_table_with_categories_and_missing_values(cuda, tmp_path, input_type):
    pytest.importorskip("pyarrow")
    frame = pytest.importorskip("pandas").DataFrame(X, columns=list("abcd"))
    frame["colour"] = np.random.default_rng(1).choice(["red", "green", "blue"], len(X), p=[0.6, 0.395, 0.005])
    frame.loc[::40, "b"] = np.nan
    X_input = frame if input_type == "frame" else tmp_path / f"pool.{input_type}"
    if input_type != "frame":
        getattr(frame, f"to_{input_type}")(X_input, index=False)
    assert_same_job(X_input, X_input)


@pytest.mark.parametrize("on_device", [False, True])
def test_dask_array(cuda, on_device):
    da = pytest.importorskip("dask.array")
    array = cuda.xp.asarray(X) if on_device else X
    X_input = da.from_array(array, chunks=((1501, 0, 2499), (4,)), name=False, asarray=False)
    for method in ("2rs", "adaptive"):
        sample = gs.sample(X_input, 50, method, random_state=0, device="cuda")
        assert sample.device == "cuda"
        assert_array_equal(cpu.to_host(sample.indices), gs.sample(X, 50, method, random_state=0).indices)
    model = gs.GaussianMixture(2, random_state=0, device="cuda").fit(X_input)
    densities = model.score_samples(X_input).compute()
    assert type(densities) is type(array)
    assert_allclose(
        cpu.to_host(densities), gs.GaussianMixture(2, random_state=0).fit(X).score_samples(X), atol=1e-3
    )
    assert_same_job(X_input, X, lambda result: cpu.to_host(result.compute()))


class Tensor:
    """Supports only DLPack and, like a PyTorch tensor, refuses to export while `requires_grad` is set."""

    def __init__(self, array, requires_grad=False):
        self.shape, self._array, self.requires_grad = array.shape, array, requires_grad

    def detach(self):
        return Tensor(self._array)

    def __dlpack__(self, **options):
        if self.requires_grad:
            raise BufferError("use tensor.detach()")
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def assert_tensors_are_accepted(make_tensor):
    X_input = make_tensor(X, requires_grad=True)
    training = (X[:200], Y[:200], np.linspace(1, 2, 200))
    assert_array_equal(
        gs.sample(X_input, 50, random_state=0).indices.get(), gs.sample(X, 50, random_state=0).indices
    )
    model, expected = gs.SVC().fit(*map(make_tensor, training)), gs.SVC().fit(*training)
    assert_allclose(model.decision_function(X_input).get(), expected.decision_function(X), atol=1e-3)


def test_dlpack_only_array(cuda):
    assert_tensors_are_accepted(lambda array, **options: Tensor(cuda.xp.asarray(array), **options))


class Bfloat16Tensor(Tensor):
    """Like a PyTorch tensor of this dtype, it can be exported only after `float()`."""

    dtype = "torch.bfloat16"

    def detach(self):
        return Bfloat16Tensor(self._array)

    def float(self):
        return Tensor(self._array, self.requires_grad) if hasattr(self._array, "get") else self._array

    def __dlpack__(self, **_):
        raise TypeError("Got unsupported ScalarType BFloat16")

    __array__ = __dlpack__


@pytest.mark.parametrize("on_device", [False, True])
def test_bfloat16_tensor_matches_float32(cuda, on_device):
    def make_tensor(array):
        return Bfloat16Tensor(cuda.xp.asarray(array) if on_device else array, requires_grad=True)

    def compute_results(convert):
        job, weights = gs.Job(convert(X), random_state=0), np.linspace(1, 2, 200, dtype=np.float32)
        job.learn(np.arange(200), Y[:200])
        svm = gs.SVC().fit(convert(X[:200]), Y[:200], convert(weights))
        yield gs.sample(convert(X), 50, random_state=0).indices
        yield from (model.decision_function(convert(X)) for model in (svm, job.detector))

    for actual, expected in zip(compute_results(make_tensor), compute_results(np.asarray), strict=True):
        assert hasattr(actual, "get") == on_device
        assert_allclose(cpu.to_host(actual), expected, atol=1e-3)


@pytest.mark.gpu
def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    assert_tensors_are_accepted(partial(torch.tensor, device="cuda"))
    tensor = torch.tensor(X, device="cuda", dtype=torch.bfloat16)
    expected = gs.sample(tensor.float().cpu().numpy(), 50, random_state=0).indices
    assert_array_equal(gs.sample(tensor, 50, random_state=0).indices.get(), expected)


def test_device_input_with_cpu_backend(cuda):
    sample = gs.sample(cuda.xp.asarray(X), 50, random_state=0, device="cpu")
    assert sample.device == "cpu"
    assert_array_equal(sample.indices.get(), gs.sample(X, 50, random_state=0).indices)


@pytest.mark.parametrize("counting", ["sort", "histogram", "hash"])
def test_grid_attributes_match_cpu(cuda, counting):
    grid, expected = gs.Grid(cuda.xp.asarray(X), "2rs", counting=counting), gs.Grid(X, "2rs")
    assert_array_equal(grid.cells, expected.cells)
    assert_array_equal(grid.counts, expected.counts)
    assert_array_equal(grid.row_cells().get(), expected.row_cells())


def test_classifiers_on_dask_array_of_device_chunks(cuda):
    da = pytest.importorskip("dask.array")
    labels = np.where(np.arange(len(Y)) < 300, Y, -1)
    X_input, y_input = (
        da.from_array(cuda.xp.asarray(values), chunks=1500, name=False, asarray=False)
        for values in (X, labels)
    )
    for make_model, rows in (
        (gs.SVC, slice(300)),
        (partial(gs.GatedSelfTrainingClassifier, max_iter=2), slice(None)),
    ):
        model = make_model().fit(X_input[rows], y_input[rows])
        expected = make_model().fit(X[rows], labels[rows])
        assert_allclose(model.predict_proba(X_input).compute().get(), expected.predict_proba(X), atol=1e-2)
        assert model.score(X_input, Y) == pytest.approx(expected.score(X, Y), abs=1e-3)


def test_cli_output_matches_cpu(cuda, tmp_path, capsys):
    for module_name in ("filelock", "matplotlib", "pyarrow", "python_calamine", "tqdm"):
        pytest.importorskip(module_name)
    from gpu_sampling.cli import main

    table = tmp_path / "pool.csv"
    np.savetxt(table, np.column_stack([X, Y]), "%.4f", ",", header="a,b,c,d,y", comments="")

    def collect_outputs(device):
        def run_command(*argv):
            assert main([*map(str, argv), "--device", device]) == 0
            return capsys.readouterr().out

        job_directory = tmp_path / device
        job = gs.Job(table, ignore=["y"], directory=job_directory, random_state=0, device=device)
        job.learn(np.arange(300), Y[:300])
        run_command("report", "--job", job_directory)
        scores = run_command("score", job_directory / "detector.npz", table).splitlines()
        sample = run_command("sample", table, "-n", 20, "--seed", 0)
        return sample, np.loadtxt(scores, delimiter=",", skiprows=1, usecols=1)

    sample, scores = collect_outputs("cuda")
    expected_sample, expected_scores = collect_outputs("cpu")
    assert sample == expected_sample
    assert_allclose(scores, expected_scores, atol=1e-3)
