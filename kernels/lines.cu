// Log-domain convolution along the lines of a grid: `gpuot/backends/lines.py` explains the tables.
//
// h is (n, lines) and out is (lines, n). A thread takes one block of outputs of one line, and a warp
// takes neighbouring lines, so that its reads are consecutive and its tables are the same.
// Macro: OUTPUTS is the width of `factors`.

constexpr double NEGLIGIBLE = -56;

extern "C" __global__ void __launch_bounds__(THREADS)
top_of_runs(const double* __restrict__ h, double* __restrict__ run_tops, Index run, Index n,
            Index lines) {
  const Index at = Index(blockIdx.x) * THREADS + threadIdx.x, first = at / lines * run;
  if (first >= n) return;
  double top = MINUS_INF;
  for (Index j = first; j < smaller(first + run, n); ++j) top = fmax(top, h[j * lines + at % lines]);
  run_tops[at] = top;
}

extern "C" __global__ void __launch_bounds__(THREADS)
convolve(const double* __restrict__ h, const double* __restrict__ run_tops, double scale,
         Index block, const double* __restrict__ least, const double* __restrict__ greatest,
         const double* __restrict__ factors, Index run, const double* __restrict__ run_least,
         const double* __restrict__ run_greatest, double* __restrict__ out, Index n, Index lines) {
  const Index at = Index(blockIdx.x) * THREADS + threadIdx.x;
  const Index line = at % lines, first = at / lines * block, origin = n - 1 + first;
  if (first >= n) return;
  h += line, run_tops += line;

  // No output of the block is below `floor`, and no term is above `top`.
  double floor = LOWEST, top = LOWEST;
  for (Index start = 0, k = 0; start < n; start += run, ++k)
    floor = fmax(floor, run_tops[k * lines] * scale - run_greatest[origin - start]);
  const auto for_likely_inputs = [&](auto visit) {
    for (Index start = 0, k = 0; start < n; start += run, ++k)
      if (run_tops[k * lines] * scale - run_least[origin - start] - floor > NEGLIGIBLE)
        for (Index j = start; j < smaller(start + run, n); ++j)
          visit(h[j * lines] * scale, origin - j);
  };
  for_likely_inputs([&](double level, Index offset) {
    floor = fmax(floor, level - greatest[offset]);
    top = fmax(top, level - least[offset]);
  });

  double sums[OUTPUTS] = {};
  for_likely_inputs([&](double level, Index offset) {
    level -= least[offset];
    if (!(level - floor > NEGLIGIBLE)) return;
    const double term = exp2(level - top);
#pragma unroll
    for (int t = 0; t < OUTPUTS; ++t) sums[t] += term * factors[offset * OUTPUTS + t];
  });
#pragma unroll
  for (int t = 0; t < OUTPUTS; ++t)
    if (t < block && first + t < n) out[line * n + first + t] = (log2(sums[t]) + top) / scale;
}
