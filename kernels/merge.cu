// Combines the splits of a pass, and leaves in `log_sums` each split's share of its row.
extern "C" __global__ void __launch_bounds__(THREADS)
merge(double* __restrict__ log_sums, const double* __restrict__ means, double* __restrict__ totals,
      double* __restrict__ averages, Index rows, Index n, Index splits) {
  const Index row = Index(blockIdx.x) * THREADS + threadIdx.x;  // counted through all problems
  if (row >= rows) return;
  const Index first = row / n * splits * n + row % n, end = first + splits * n;

  double top = LOWEST, sum = 0, weighted[SLOTS] = {};
  for (Index at = first; at < end; at += n) top = fmax(top, log_sums[at]);
  for (Index at = first; at < end; at += n) sum += log_sums[at] = exp2(log_sums[at] - top);
  const double inverse = sum > 0 ? 1 / sum : 0;
  for (Index at = first; at < end; at += n) {
    log_sums[at] *= inverse;
    for (int channel = 0; channel < CHANNELS; ++channel)
      weighted[channel] += log_sums[at] * means[at * CHANNELS + channel];
  }
  totals[row] = top + log2(sum);
  for (int channel = 0; channel < CHANNELS; ++channel)
    averages[row * CHANNELS + channel] = weighted[channel];
}
