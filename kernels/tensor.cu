// exponent_ij = bias_j + scale x_i . y_j on the tensor cores, with no values to average.
//
// Each point is 16 STEPS fp16 numbers, two to a word. The caller splits every coordinate into a high
// and a low part and pairs them up, so that the product has float32's accuracy.

constexpr int WORDS = 8 * STEPS;
constexpr int PITCH = WORDS + 4;  // so that a warp's 8 x 4 reads fall in different banks
constexpr int TILE = STEPS <= 10 ? 128 : STEPS <= 20 ? 64 : 32;  // columns in 48 KiB
constexpr int STRIP = 32;  // columns whose exponents are in registers at once

struct alignas(16) FourWords {
  unsigned words[4];
};

// A warp takes BANDS bands of 16 rows. In the layout of mma.m16n8k16 a lane holds the rows `line` and
// `line + 8` of a band, and the columns `2 pair` and `2 pair + 1` of every eight.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
products(const unsigned* __restrict__ x, const unsigned* __restrict__ y, Index batched, PASS) {
  const Unit unit(THREADS / WARP * 16 * BANDS, n, splits, starts);
  const int line = threadIdx.x % WARP / 4, pair = threadIdx.x % 4;
  const Index first = unit.first_row + threadIdx.x / WARP * 16 * BANDS + line;
  x += unit.problem * batched * n * WORDS;
  y += unit.problem * batched * m * WORDS;
  bias += unit.problem * m;

  unsigned own[BANDS][STEPS][4];
#pragma unroll
  for (int band = 0; band < BANDS; ++band)
#pragma unroll
    for (int at = 0; at < STEPS * 4; ++at)
      own[band][at / 4][at % 4] =
          x[smaller(first + band * 16 + at % 2 * 8, n - 1) * WORDS + at / 2 * 4 + pair];

  alignas(16) __shared__ unsigned tile[TILE * PITCH];
  alignas(8) __shared__ float levels[TILE];
  Softmax rows[2 * BANDS];
  for (Index base = unit.start; base < unit.stop; base += TILE) {
    const int count = smaller(TILE, unit.stop - base);
    const FourWords* source = reinterpret_cast<const FourWords*>(y + base * WORDS);
    __syncthreads();  // the last tile has been read
    for (int at = threadIdx.x; at < TILE * WORDS / 4; at += THREADS) {
      const int column = at / (WORDS / 4);
      reinterpret_cast<FourWords*>(tile)[at + column] = column < count ? source[at] : FourWords{};
    }
    if (threadIdx.x < TILE)
      levels[threadIdx.x] = threadIdx.x < count ? bias[base + threadIdx.x] : MINUS_INF;
    __syncthreads();  // this one has been written

#pragma unroll 1
    for (int strip = 0; strip < count; strip += STRIP) {
      float exponents[2 * BANDS][STRIP / 4];
#pragma unroll
      for (int eight = 0; eight < STRIP / 8; ++eight) {
        float sums[BANDS][4] = {};
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
          const unsigned* words = tile + (strip + eight * 8 + line) * PITCH + step * 8 + pair;
          const unsigned column[2] = {words[0], words[4]};
#pragma unroll
          for (int band = 0; band < BANDS; ++band) warp_matmul(sums[band], own[band][step], column);
        }
#pragma unroll
        for (int at = 0; at < 4 * BANDS; ++at)
          exponents[at / 2][2 * eight + at % 2] =
              levels[strip + eight * 8 + 2 * pair + at % 2] + float(scale) * sums[at / 4][at % 4];
      }
#pragma unroll
      for (int r = 0; r < 2 * BANDS; ++r) rows[r].add(exponents[r], [](int, int) { return 0; });
    }
#pragma unroll
    for (int r = 0; r < 2 * BANDS; ++r) rows[r].bank();
  }
#pragma unroll
  for (int r = 0; r < 2 * BANDS; ++r) {
    rows[r].join_lanes<4>();
    if (pair == 0 && first + r * 8 < n) rows[r].write(log_sums, means, unit.output + first + r * 8);
  }
}
