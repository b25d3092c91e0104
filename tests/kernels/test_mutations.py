"""Mutation tests: the emulation must detect a faulty kernel, or its passing tests would verify nothing."""

from pathlib import Path

import pytest
from kernel_cases import CASE_BY_KERNEL

from gpu_sampling.backends import choose_backend
from gpu_sampling.utils.errors import DeviceError

pytestmark = pytest.mark.kernels

KERNEL_DIRECTORY = Path(__file__).parents[2] / "kernels"
BARRIER = "__syncthreads();"


def count_barriers(name):
    source = (KERNEL_DIRECTORY / f"{name}.cu").read_text()
    if "tile_product.cuh" in source:
        source += (KERNEL_DIRECTORY / "tile_product.cuh").read_text()
    return source.count(BARRIER)


def run_mutant(cuda, gpu, name, mutate):
    check, *arguments = CASE_BY_KERNEL[name]
    check(cuda, *arguments)
    gpu.mutate_source = lambda code: mutate(code) if f"\n{name}(" in code else code
    with pytest.raises(AssertionError) as exception_info:
        check(cuda, *arguments)
    return str(exception_info.value)


@pytest.mark.parametrize(
    ("name", "barrier_index"), [(name, i) for name in CASE_BY_KERNEL for i in range(count_barriers(name))]
)
def test_removed_barrier_is_detected(emulated_cuda, gpu, name, barrier_index):
    def remove_barrier(code):
        segments = code.split(BARRIER)
        return BARRIER.join(segments[: barrier_index + 1]) + BARRIER.join(segments[barrier_index + 1 :])

    assert "shared memory" in run_mutant(emulated_cuda, gpu, name, remove_barrier)


MUTATIONS = [
    ("column_bounds", "index + j < n_values", "index + j <= n_values", "out of bounds"),
    ("column_bounds", "load_pack<PACK>(x + index", "load_pack<PACK>(x + 1 + index", "misaligned"),
    ("column_bounds", "PACK + slot) % D", "PACK + slot + 1) % D", "not equal"),
    ("box_keys", "min_of(truncate_to_u32(position), last_cell)", "truncate_to_u32(position)", "not equal"),
    ("box_keys", "u * GROUPS_PER_BLOCK < n_rows", "u * GROUPS_PER_BLOCK <= n_rows", "out of bounds"),
    ("softsign_scaling", "n_features + indicator]", "n_features + indicator - 1]", "not equal"),
    ("lattice_keys", "rare_codes[feature]", "rare_codes[first_column]", "not equal"),
    ("histogram", "atomicAdd(&counts[slot], count)", "counts[slot] += count", "race in shared"),
    ("histogram", "atomicAdd(&bins[key], count)", "bins[key] += count", "race in global"),
    ("histogram", "atomicAdd(&bins[key], count)", "atomicAdd(&bins[key], 1u)", "not equal"),
    ("bucket_ends", "|| end == n_keys", "", "not equal"),
    ("responsibilities", "= weight * sum.get_log_sum()", "= sum.get_log_sum()", "Not equal"),
    ("moments_fused", "weighted * q[j]", "weighted * q[i]", "Not equal"),
    ("moments_fused", "accumulate_moments(sums, q, p,", "accumulate_moments(sums, p, q,", "Not equal"),
    ("moments_fused", "__shfl_xor_sync(FULL_MASK, responsibility, 1)", "responsibility", "Not equal"),
    ("histogram", "counter.counts[slot] = 0;", "", "uninitialised"),
    ("bucket_ends", "totals[warp - 1]", "totals[warp]", "race in global"),
    ("bucket_ends", "const u32 last_mask =", "if (!is_last) continue; const u32 last_mask =", "divergence"),
    ("draw_filter", "(tile_salt, tile)", "(tile_salt, tile + 1)", "not equal"),
    ("draw_filter", "word > thresholds", "word >= thresholds", "not equal"),
    ("draw_filter", "words[j] <= bounds", "words[j] < bounds", "not equal"),
    ("draw_filter", "multiplier >> shift", "multiplier >> shift >> 1", "not equal"),
    ("draw_filter", "!is_in_range(j) || ", "", "out of bounds"),
    ("hash_counts", "max_of<u32>(slot, key != 0)", "slot + 1", "out of bounds"),
    ("hash_counts", "atomicAdd(&counts[slot], 1u)", "++counts[slot]", "race in shared"),
    ("hash_counts", "atomicAdd(&counts[slot], count)", "atomicAdd(&counts[slot], 1u)", "not equal"),
    ("hash_counts", "slot_key == 0 || slot_key == key", "slot_key != 1", "not equal"),
    ("hash_counts", " || global_table.insert(key, 1)", " || true", "not equal"),
    ("rbf_narrow", "? vector.term - row_terms[r]", "? -row_terms[r]", "Not equal"),
    ("rbf_narrow", "s < size", "s < size - 1", "Not equal"),
    ("rbf_narrow", "compute_power<N - 1>(base) * base", "compute_power<N - 1>(base)", "Not equal"),
    ("rbf_narrow", "gains[indicator], ++indicator", "gains[indicator]", "Not equal"),
    ("rbf_wide", "ratios[w] * exponent", "ratios[1] * exponent", "Not equal"),
    ("rbf_wide", "get_tile_row(r) % WARP_SIZE", "(get_tile_row(r) + 1) % WARP_SIZE", "Not equal"),
    ("score_filter", "difference * second_sign", "difference", "not equal"),
    ("score_filter", "row < size && ", "", "not equal"),
    ("score_filter", "& ((1u << lane) - 1)", "& 0", "race in global"),
    ("score_bins", "ceil(score", "(score", "Not equal"),
    ("score_bins", "row >= n_rows", "row > n_rows", "out of bounds"),
    ("linear_scores", "* coefficients[d]", "* coefficients[lane]", "Not equal"),
    ("linear_scores", "lane == 0 && ", "", "race in global"),
    ("row_hashes", "bits << 1 ? bits : 0", "bits", "not equal"),
    ("row_hashes", "value != value", "false", "not equal"),
    ("forest", "exact_sub(a, b)) > 0", "exact_sub(a, b)) >= 0", "not equal"),
    ("forest", ">= first_inexact_column", ">= 0", "not equal"),
    ("forest", "row >= n_rows", "row > n_rows", "out of bounds"),
    ("forest", "columns[d + j][threadIdx.x]", "columns[d + j][threadIdx.x / 2]", "shared memory"),
    ("densities_narrow", "whitener[e * D + d]", "whitener[d * D + e]", "Not equal"),
    ("densities_wide", "(p + 1) * PANEL)", "p * PANEL + 1)", "Not equal"),
    ("densities_diagonal", "whiteners + k * D + d", "whiteners + d", "Not equal"),
    ("responsibilities", "row >= n_rows", "row > n_rows", "out of bounds"),
    ("moments_fused", "(PITCH - D), packs", "(PITCH - D) + PACK, packs", "uninitialised"),
    ("moments_diagonal", "row = group;", "row = group + 1;", "Not equal"),
    ("moments_outer", "offset + r < size", "offset + r <= size", "Not equal"),
    ("moments_outer", "k * component_stride + ", "", "Not equal"),
    ("densities_wide", "= whitened[i / COLUMNS]", "= whitened[0]", "Not equal"),
]


# NumPy reports "not equal" for an exact comparison, and "Not equal" for one with a tolerance.
RESULT_CHANGING_MUTATIONS = [
    (name, original, replacement)
    for name, original, replacement, symptom in MUTATIONS
    if symptom.lower() == "not equal"
]


@pytest.mark.parametrize(("name", "original", "replacement", "symptom"), MUTATIONS)
def test_mutation_is_detected(emulated_cuda, gpu, name, original, replacement, symptom):
    assert symptom in run_mutant(emulated_cuda, gpu, name, lambda code: code.replace(original, replacement))


@pytest.mark.parametrize(("name", "original", "replacement"), RESULT_CHANGING_MUTATIONS)
def test_parity_check_detects_wrong_result(gpu, name, original, replacement):
    """The other mutations cause memory errors, which need not change a result."""
    check, *arguments = CASE_BY_KERNEL[name]
    gpu.mutate_source = lambda code: code.replace(original, replacement) if f"\n{name}(" in code else code
    with pytest.raises(DeviceError, match=f"differs from the CPU's in .*{name}"):
        check(choose_backend("cuda", 0), *arguments)


def test_every_kernel_has_result_changing_mutation():
    kernel_names = {path.stem for path in KERNEL_DIRECTORY.glob("*.cu")}
    assert {name for name, _, _ in RESULT_CHANGING_MUTATIONS} == kernel_names
