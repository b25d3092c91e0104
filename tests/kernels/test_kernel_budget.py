"""bench/kernel_budget.py counts a known kernel correctly, and the shipped kernels meet their targets."""

import importlib
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.kernels

# Each iteration reads one value, runs 64 dependent multiply-adds, and has one cold branch.
CHAIN = """
extern "C" __global__ void chain(const float* x, int n, float* total, unsigned* n_negative) {
  float sum = 1;
#pragma unroll 1
  for (int i = 0; i < n; ++i) {
    const float value = x[i];
#pragma unroll
    for (int j = 0; j < 64; ++j) sum = sum * value + value;
    if (value < 0) {
#pragma unroll
      for (int j = 0; j < 300; ++j) sum = sum * sum + value;
      total[atomicAdd(n_negative, 1)] = sum;
    }
  }
  total[threadIdx.x] = sum;
}
"""


@pytest.fixture
def budget(gpu, monkeypatch):
    pytest.importorskip("cuda.pathfinder")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    return importlib.import_module("kernel_budget")


def test_cost_of_loop_with_known_length(budget):
    chain = SimpleNamespace(code=CHAIN, options=())
    h100 = budget.GPUS[0]
    cost = budget.estimate_cost(budget.Step("chain", 4, "LDG", markers_per_row=10), chain, h100)
    assert 64 < cost.inner_loop < 85
    assert cost.limit == "issue"
    assert cost.seconds_per_row[0] == pytest.approx(10 * cost.inner_loop / 33.45e12, rel=1e-3, abs=0)
    cost = budget.estimate_cost(budget.Step("chain", 3000, "LDG", markers_per_row=10), chain, h100)
    assert cost.limit == "memory"
    assert cost.seconds_per_row.tolist() == pytest.approx([1e-9, 1e-9], rel=1e-6, abs=0)


def test_estimated_times_meet_targets(budget):
    for workload in budget.WORKLOADS:
        kernels = budget.collect_launches(workload)
        assert set(kernels) == {step.kernel for step in workload.steps}
        costs = [budget.estimate_cost(step, kernels[step.kernel], budget.GPUS[0]) for step in workload.steps]
        assert not any(cost.spilled_bytes for cost in costs)
        if workload.target_ms:
            milliseconds = 1000 * workload.n_rows * sum(cost.seconds_per_row[0] for cost in costs)
            assert workload.target_ms / 2 < milliseconds < workload.target_ms, workload.title


def test_every_kernel_has_a_budget(budget):
    shipped = {path.stem for path in budget.ROOT.glob("kernels/*.cu")}
    assert {step.kernel for workload in budget.WORKLOADS for step in workload.steps} == shipped


def test_no_workload_is_limited_by_float64_on_workstation_gpu(budget):
    for workload in budget.WORKLOADS:
        kernels = budget.collect_launches(workload)
        for step in workload.steps:
            assert budget.estimate_cost(step, kernels[step.kernel], budget.GPUS[1]).limit != "float64", step
