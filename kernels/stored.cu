// Passes over a stored cost. In both directions a warp reads consecutive addresses.
//
// Macros: STORED is the matrix's type. With ORDERED, position j of the splits is column order[j].

using stored = STORED;
using wide = decltype(stored() + real());

INLINE Index column_at(const Index* order, Index position) {
  return ORDERED ? order[position] : position;
}

// C_ij = matrix[i][j]. A warp takes four rows, so that they share each load of the bias.
extern "C" __global__ void __launch_bounds__(THREADS, 2)  // or ptxas spills for occupancy
along_rows(const stored* __restrict__ matrix, Index matrix_stride, const Index* __restrict__ order,
           PASS) {
  constexpr int ROWS = 4, DEPTH = 4;
  const Unit unit(THREADS / WARP * ROWS, n, splits, starts);
  const Index first = unit.first_row + threadIdx.x / WARP * ROWS;
  const int lane = threadIdx.x % WARP;
  matrix += unit.problem * matrix_stride;
  bias += unit.problem * m;
  values += unit.problem * values_stride;

  Softmax rows[ROWS];
  for (Index base = unit.start + lane, round = 1; base < unit.stop; base += WARP * DEPTH, ++round) {
    stored costs[ROWS][DEPTH];
    wide biases[DEPTH];
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      const Index position = smaller(base + k * WARP, unit.stop - 1);
      biases[k] = position == base + k * WARP ? bias[position] : MINUS_INF;
#pragma unroll
      for (int r = 0; r < ROWS; ++r)
        costs[r][k] = matrix[smaller(first + r, n - 1) * m + column_at(order, position)];
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      real exponents[DEPTH];
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) exponents[k] = biases[k] - wide(scale) * costs[r][k];
      rows[r].add(exponents, [&](int k, int channel) {
        return MEAN_COST ? double(costs[r][k]) : values[(base + k * WARP) * CHANNELS + channel];
      });
      if (round % 16 == 0) rows[r].bank();
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    rows[r].join_lanes<WARP>();
    if (lane == 0 && first + r < n) rows[r].write(log_sums, means, unit.output + first + r);
  }
}

// C_ij = matrix[j][i]. A thread takes one row, which runs down the matrix.
extern "C" __global__ void __launch_bounds__(THREADS)
down_columns(const stored* __restrict__ matrix, Index matrix_stride,
             const Index* __restrict__ order, PASS) {
  constexpr int DEPTH = 16;
  const Unit unit(THREADS, n, splits, starts);
  const Index i = unit.first_row + threadIdx.x;
  if (i >= n) return;
  matrix += unit.problem * matrix_stride + i;
  bias += unit.problem * m;
  values += unit.problem * values_stride;

  Softmax row;
  for (Index base = unit.start; base < unit.stop; base += DEPTH) {
    stored costs[DEPTH];
    real exponents[DEPTH];
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      const Index position = smaller(base + k, unit.stop - 1);
      costs[k] = matrix[column_at(order, position) * n];
      const wide level = position == base + k ? bias[position] : MINUS_INF;
      exponents[k] = level - wide(scale) * costs[k];
    }
    row.add(exponents, [&](int k, int channel) {
      return MEAN_COST ? double(costs[k]) : values[(base + k) * CHANNELS + channel];
    });
    row.bank();
  }
  row.write(log_sums, means, unit.output + i);
}
