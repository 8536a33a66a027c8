// Any power of a distance in any dimension, from differences.
//
// Points are stored by axis: x is (problems or 1, axes, n). Macros: NORM is 1 or 2. The sum over the
// axes is raised to `exponent`, which ROOT says is 1 (ROOT = 1), a half (2) or anything else (0).

constexpr int ROWS = 2, COLUMNS = SINGLE ? 32 : 16, AXES_AT_ONCE = 32;

// Sets the costs from this thread's rows to the tile of columns at `base`. The whole block calls it.
INLINE void tile_costs(const real* x, const real* y, int axes, double exponent, Index first_row,
                       Index base, Index n, Index m, real (&costs)[ROWS][COLUMNS]) {
  alignas(16) __shared__ real tile[AXES_AT_ONCE][COLUMNS];
#pragma unroll
  for (int at = 0; at < ROWS * COLUMNS; ++at) costs[at / COLUMNS][at % COLUMNS] = 0;

  for (int first_axis = 0; first_axis < axes; first_axis += AXES_AT_ONCE) {
    const int depth = smaller(AXES_AT_ONCE, axes - first_axis);
    __syncthreads();  // the last tile has been read
    for (int at = threadIdx.x; at < depth * COLUMNS; at += THREADS)
      tile[at / COLUMNS][at % COLUMNS] =
          y[(first_axis + at / COLUMNS) * m + smaller(base + at % COLUMNS, m - 1)];
    __syncthreads();  // this one has been written
    for (int axis = 0; axis < depth; ++axis) {
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const real own = x[(first_axis + axis) * n + smaller(first_row + r * THREADS, n - 1)];
#pragma unroll
        for (int k = 0; k < COLUMNS; ++k) {
          const real difference = own - tile[axis][k];
          costs[r][k] += NORM == 1 ? fabs(difference) : difference * difference;
        }
      }
    }
  }
#pragma unroll
  for (int at = 0; at < ROWS * COLUMNS; ++at) {
    real& cost = costs[at / COLUMNS][at % COLUMNS];
    cost = ROOT == 1 ? cost : ROOT == 2 ? sqrt(cost) : fast_exp2(real(exponent) * log2(cost));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
distances(const real* __restrict__ x, const real* __restrict__ y, Index batched, int axes,
          double exponent, PASS) {
  const Unit unit(THREADS * ROWS, n, splits, starts);
  const Index first = unit.first_row + threadIdx.x;
  x += unit.problem * batched * axes * n;
  y += unit.problem * batched * axes * m;
  bias += unit.problem * m;
  values += unit.problem * values_stride;

  alignas(16) __shared__ real levels[2][COLUMNS];  // one is written while the other is still read
  Softmax rows[ROWS];
  int side = 0;
  for (Index base = unit.start; base < unit.stop; base += COLUMNS, side ^= 1) {
    if (threadIdx.x < COLUMNS)
      levels[side][threadIdx.x] = base + threadIdx.x < unit.stop ? bias[base + threadIdx.x] : MINUS_INF;
    real costs[ROWS][COLUMNS];
    tile_costs(x, y, axes, exponent, first, base, n, m, costs);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      real exponents[COLUMNS];
#pragma unroll
      for (int k = 0; k < COLUMNS; ++k) exponents[k] = levels[side][k] - real(scale) * costs[r][k];
      rows[r].add(exponents, [&](int k, int channel) {
        return MEAN_COST ? double(costs[r][k]) : values[(base + k) * CHANNELS + channel];
      });
      rows[r].bank();
    }
  }
#pragma unroll
  for (int r = 0; r < ROWS; ++r)
    if (first + r * THREADS < n) rows[r].write(log_sums, means, unit.output + first + r * THREADS);
}

// table[problem][j][i] = scale C_ij: transposed, so that a warp writes consecutive addresses.
extern "C" __global__ void __launch_bounds__(THREADS)
tabulate(const real* __restrict__ x, const real* __restrict__ y, Index batched, int axes,
         double exponent, double scale, const Index* __restrict__ starts, real* __restrict__ table,
         Index n, Index m, Index splits) {
  const Unit unit(THREADS * ROWS, n, splits, starts);
  const Index first = unit.first_row + threadIdx.x;
  x += unit.problem * batched * axes * n;
  y += unit.problem * batched * axes * m;
  table += unit.problem * m * n;

  for (Index base = unit.start; base < unit.stop; base += COLUMNS) {
    real costs[ROWS][COLUMNS];
    tile_costs(x, y, axes, exponent, first, base, n, m, costs);
#pragma unroll
    for (int at = 0; at < ROWS * COLUMNS; ++at) {
      const Index i = first + at / COLUMNS * THREADS, j = base + at % COLUMNS;
      if (i < n && j < unit.stop) table[j * n + i] = real(scale) * costs[at / COLUMNS][at % COLUMNS];
    }
  }
}
