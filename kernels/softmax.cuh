// What every reduction shares. A pass reduces 2 ^ (bias_j - scale C_ij) over the columns j.
//
// The columns are cut into splits, and a block takes some rows of one split of one problem. Each
// writes its own partial result, which `merge` combines: no atomics, so every run gives the same bits.
//
// Macros: REAL is float or double. CHANNELS values for each column are averaged, or with MEAN_COST
// the cost itself.

using real = REAL;
using Index = long long;

constexpr int THREADS = 128, WARP = 32, SLOTS = CHANNELS ? CHANNELS : 1;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr bool SINGLE = sizeof(real) == 4;
constexpr real LOWEST = SINGLE ? -3e38 : -1e308;  // finite, so that LOWEST - LOWEST is zero

#define INLINE __device__ __forceinline__
#define MINUS_INF __int_as_float(0xff800000)

// `bias` (problems, m) and `values` (problems or 1, m, CHANNELS) are in the order of the splits.
#define PASS                                                                                  \
  const double* __restrict__ bias, double scale, const Index* __restrict__ starts,           \
      const double* __restrict__ values, Index values_stride, double* __restrict__ log_sums, \
      double* __restrict__ means, Index n, Index m, Index splits

INLINE double fast_exp2(double exponent) { return exp2(exponent); }
INLINE Index smaller(Index left, Index right) { return left < right ? left : right; }

// The share of a pass that this block takes.
struct Unit {
  Index problem, row_block, first_row, start, stop, output;

  INLINE Unit(Index rows_per_block, Index n, Index splits, const Index* starts) {
    const Index row_blocks = (n + rows_per_block - 1) / rows_per_block;
    const Index slab = blockIdx.x / row_blocks, split = slab % splits;
    problem = slab / splits;
    row_block = blockIdx.x % row_blocks;
    first_row = row_block * rows_per_block;
    start = starts[split];
    stop = starts[split + 1];
    output = slab * n;
  }
};

// One row's running sum of 2 ^ (exponent - top), and of values weighted by that.
struct Softmax {
  real top = LOWEST, recent = 0, banked_top = LOWEST;
  double banked = 0;  // `recent` moves here now and then, since a long float32 sum would drift
  real weighted[SLOTS] = {};

  // `value(k, channel)` belongs to `exponents[k]`. It is not read where the exponent is -inf.
  template <int N, class Value>
  INLINE void add(const real (&exponents)[N], Value value) {
    real highest = top;
#pragma unroll
    for (int k = 0; k < N; ++k) highest = fmax(highest, exponents[k]);
    raise(highest);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const real term = fast_exp2(exponents[k] - top);
      recent += term;
#pragma unroll
      for (int channel = 0; channel < CHANNELS; ++channel)
        if (term > 0) weighted[channel] += term * real(value(k, channel));
    }
  }

  INLINE void raise(real highest) {
    const real shrink = fast_exp2(top - highest);
    top = highest;
    recent *= shrink;
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel) weighted[channel] *= shrink;
  }

  INLINE void bank() {
    banked = banked * fast_exp2(banked_top - top) + recent;
    banked_top = top;
    recent = 0;
  }

  // Each run of LANES lanes has shared one row. Afterwards all of them hold its total.
  template <int LANES>
  INLINE void join_lanes() {
    real highest = top;
#pragma unroll
    for (int apart = LANES / 2; apart; apart /= 2)
      highest = fmax(highest, __shfl_xor_sync(ALL_LANES, highest, apart));
    raise(highest);
    bank();
#pragma unroll
    for (int apart = LANES / 2; apart; apart /= 2) {
      banked += __shfl_xor_sync(ALL_LANES, banked, apart);
#pragma unroll
      for (int channel = 0; channel < CHANNELS; ++channel)
        weighted[channel] += __shfl_xor_sync(ALL_LANES, weighted[channel], apart);
    }
  }

  INLINE void write(double* log_sums, double* means, Index at, double offset = 0) {
    bank();
    log_sums[at] = banked > 0 ? offset + top + log2(banked) : double(MINUS_INF);
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel)
      means[at * CHANNELS + channel] = banked > 0 ? weighted[channel] / banked : 0;
  }
};
