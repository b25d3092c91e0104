// score(x) = Σ_t values[the leaf of tree t that x reaches], summed in tree order. It is NaN if, at a split on
// a column from first_inexact_column on, x is less than error_bound from the threshold.
//
// A thread traverses the trees sequentially for one row, so a warp works on one tree, which stays cached. If
// STAGED, the rows are first copied to shared memory in column-major order, so that there are no bank
// conflicts whichever columns the lanes read.
//
//   x  (n_rows, D)      values  (n_nodes,)      scores  (n_rows,)
//   nodes  (n_nodes, 4): one Node per row. The first n_trees are the roots
#include "rows.cuh"
#include "exact.cuh"

struct alignas(16) Node {
  int column;  // negative at a leaf
  int left;    // the right child is left + 1
  Value threshold;
};

constexpr bool STAGED = D * THREADS * sizeof(Value) <= 32768;

// Tests the bits of a - b, because a float32 comparison would flush subnormals to zero.
[[maybe_unused]] __device__ __forceinline__ bool is_greater(float a, float b) {
  return __float_as_int(exact_sub(a, b)) > 0;
}
[[maybe_unused]] __device__ __forceinline__ bool is_greater(double a, double b) { return a > b; }

extern "C" __global__ void __launch_bounds__(THREADS, 2)
forest(const Value* __restrict__ x, i64 n_rows, const int* __restrict__ nodes,
       const Value* __restrict__ values, int n_trees, int first_inexact_column, Value error_bound,
       Value* __restrict__ scores) {
  __shared__ Value columns[STAGED ? D : 1][THREADS];
  const i64 row = get_global_thread_index();
  if (row >= n_rows) return;
  // A thread reads back only what it wrote, so no barrier is needed.
  if constexpr (STAGED) {
#pragma unroll 4
    for (int d = 0; d < D; d += PACK) {
      const auto pack = load_pack<PACK>(x + row * D + d);
#pragma unroll
      for (int j = 0; j < PACK; ++j) columns[d + j][threadIdx.x] = pack.data[j];
    }
  }

  const Node* all_nodes = reinterpret_cast<const Node*>(nodes);
  Value sum = 0, min_distance = error_bound;
  for (int tree = 0; tree < n_trees; ++tree) {
    int node_index = tree;
    for (Node node = all_nodes[node_index]; node.column >= 0; node = all_nodes[node_index]) {
      const Value value = STAGED ? columns[node.column][threadIdx.x] : x[row * D + node.column];
      node_index = node.left + is_greater(value, node.threshold);
      if (node.column >= first_inexact_column)
        min_distance = fmin(min_distance, fabs(exact_sub(value, node.threshold)));
    }
    sum += values[node_index];
  }
  scores[row] = min_distance < error_bound ? Value(nanf("")) : sum;
}
