// The squared Euclidean distance in AXES dimensions, few enough to keep a row's point in registers.
//
// A block's rows are neighbours. With c their centre and z a column that is good there,
//
//   exponent(x, y) = exponent(x, z) + [exponent(c, y) - exponent(c, z)] + 2 scale (y - z) . (x - c)
//
// The first two terms are worked out in float64, once a row and once a column. What is left for
// each pair is small, and its bound over the block's box proves most tiles negligible.
// x is (problems or 1, n, AXES), and block b takes the rows order[b * BLOCK_ROWS + ...].

constexpr int ROWS = 4, BLOCK_ROWS = THREADS * ROWS, DEPTH = SINGLE ? 8 : 4;
constexpr int ANCHOR_CANDIDATES = 16384;  // any column gives a true bound; a better one, a tighter
constexpr double NEGLIGIBLE = SINGLE ? -30 : -60;

// Each block of rows of each problem has these, AXES numbers each, and then the anchor's bias.
constexpr int CENTRE = 0, RADIUS = AXES, ANCHOR = 2 * AXES, ANCHOR_BIAS = 3 * AXES;
constexpr int FRAME = 3 * AXES + 1;

INLINE double squared_distance(const double* left, const double* right) {
  double sum = 0;
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis)
    sum += (left[axis] - right[axis]) * (left[axis] - right[axis]);
  return sum;
}

INLINE double block_max(double value) {
  __shared__ double by_warp[THREADS / WARP];
  for (int apart = WARP / 2; apart; apart /= 2)
    value = fmax(value, __shfl_xor_sync(ALL_LANES, value, apart));
  __syncthreads();  // the last call's results have been read
  if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  for (int warp = 0; warp < THREADS / WARP; ++warp) value = fmax(value, by_warp[warp]);
  return value;
}

extern "C" __global__ void __launch_bounds__(THREADS)
choose_frames(const double* __restrict__ x, const double* __restrict__ y, Index batched,
              const Index* __restrict__ order, double* __restrict__ frames,
              const double* __restrict__ bias, double scale, Index n, Index m) {
  const Index row_blocks = (n + BLOCK_ROWS - 1) / BLOCK_ROWS, problem = blockIdx.x / row_blocks;
  const Index first = blockIdx.x % row_blocks * BLOCK_ROWS + threadIdx.x;
  x += problem * batched * n * AXES;
  y += problem * batched * m * AXES;
  bias += problem * m;
  double* frame = frames + Index(blockIdx.x) * FRAME;

  double centre[AXES];
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis) {
    double high = MINUS_INF, minus_low = MINUS_INF;
    for (int r = 0; r < ROWS; ++r) {
      const double coordinate = x[order[smaller(first + r * THREADS, n - 1)] * AXES + axis];
      high = fmax(high, coordinate);
      minus_low = fmax(minus_low, -coordinate);
    }
    high = block_max(high);
    minus_low = block_max(minus_low);
    centre[axis] = (high - minus_low) / 2;
    if (threadIdx.x == 0) {
      frame[CENTRE + axis] = centre[axis];
      frame[RADIUS + axis] = fmax(high - centre[axis], centre[axis] + minus_low);
    }
  }

  // A sample of the columns will do, unless all of it has no weight.
  double best = MINUS_INF, block_best = MINUS_INF;
  Index chosen = 0;
  for (Index stride = m / ANCHOR_CANDIDATES + 1; stride > 0 && block_best == MINUS_INF;
       stride = stride > 1) {
    for (Index j = threadIdx.x * stride; j < m; j += THREADS * stride) {
      const double level = bias[j] - scale * squared_distance(centre, y + j * AXES);
      if (level > best) best = level, chosen = j;
    }
    block_best = block_max(best);
  }
  chosen = block_max(best == block_best ? chosen : 0);
  if (threadIdx.x < AXES) frame[ANCHOR + threadIdx.x] = y[chosen * AXES + threadIdx.x];
  if (threadIdx.x == 0) frame[ANCHOR_BIAS] = fmax(bias[chosen], -1e300);
}

struct alignas(16) Column {
  real tilt[AXES], level;
};

extern "C" __global__ void __launch_bounds__(THREADS)
quadratic(const double* __restrict__ x, const double* __restrict__ y, Index batched,
          const Index* __restrict__ order, const double* __restrict__ frames, PASS) {
  const Unit unit(BLOCK_ROWS, n, splits, starts);
  const Index first = unit.first_row + threadIdx.x, row_blocks = (n + BLOCK_ROWS - 1) / BLOCK_ROWS;
  const double* frame = frames + (unit.problem * row_blocks + unit.row_block) * FRAME;
  x += unit.problem * batched * n * AXES;
  y += unit.problem * batched * m * AXES;
  bias += unit.problem * m;
  values += unit.problem * values_stride;

  real points[ROWS][AXES];
#pragma unroll
  for (int at = 0; at < ROWS * AXES; ++at) {
    const Index i = order[smaller(first + at / AXES * THREADS, n - 1)];
    points[at / AXES][at % AXES] = x[i * AXES + at % AXES] - frame[CENTRE + at % AXES];
  }
  const double best = frame[ANCHOR_BIAS] - scale * squared_distance(frame + CENTRE, frame + ANCHOR);

  __shared__ Column tile[THREADS];
  Softmax rows[ROWS];
  for (Index base = unit.start; base < unit.stop; base += THREADS) {
    const Index j = smaller(base + threadIdx.x, unit.stop - 1);
    Column own;
    own.level = bias[j] - scale * squared_distance(frame + CENTRE, y + j * AXES) - best;
    if (j < base + threadIdx.x) own.level = MINUS_INF;
    real reach = 0;
#pragma unroll
    for (int axis = 0; axis < AXES; ++axis) {
      own.tilt[axis] = 2 * scale * (y[j * AXES + axis] - frame[ANCHOR + axis]);
      reach += fabs(own.tilt[axis]) * real(frame[RADIUS + axis]);
    }
    // This barrier also says that the last tile has been read.
    if (!__syncthreads_or(own.level + reach * real(1.00001) > real(NEGLIGIBLE))) continue;
    tile[threadIdx.x] = own;
    __syncthreads();

    const int count = smaller(THREADS, unit.stop - base);
#pragma unroll 1
    for (int at = 0; at < count; at += DEPTH) {
      real exponents[ROWS][DEPTH];
#pragma unroll
      for (int k = 0; k < DEPTH; ++k) {
        const Column column = tile[at + k];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
          exponents[r][k] = column.level;
#pragma unroll
          for (int axis = 0; axis < AXES; ++axis)
            exponents[r][k] += column.tilt[axis] * points[r][axis];
        }
      }
#pragma unroll
      for (int r = 0; r < ROWS; ++r)
        rows[r].add(exponents[r],
                    [&](int k, int channel) { return values[(base + at + k) * CHANNELS + channel]; });
    }
#pragma unroll
    for (int r = 0; r < ROWS; ++r) rows[r].bank();
  }

#pragma unroll
  for (int r = 0; r < ROWS; ++r) {
    if (first + r * THREADS >= n) continue;
    const Index i = order[first + r * THREADS];
    const double offset = frame[ANCHOR_BIAS] - scale * squared_distance(x + i * AXES, frame + ANCHOR);
    rows[r].write(log_sums, means, unit.output + i, offset);
  }
}
