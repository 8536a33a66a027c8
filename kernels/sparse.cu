// A pass over compressed sparse rows, in one split. Eight lanes share a row.
extern "C" __global__ void __launch_bounds__(THREADS)
sparse_rows(const Index* __restrict__ row_starts, const Index* __restrict__ columns,
            const double* __restrict__ costs, PASS) {
  constexpr int LANES = 8;
  const Unit unit(THREADS / LANES, n, splits, starts);
  const Index i = unit.first_row + threadIdx.x / LANES, clamped = smaller(i, n - 1);
  const int lane = threadIdx.x % LANES;
  bias += unit.problem * m;
  values += unit.problem * values_stride;

  Softmax row;
  for (Index entry = row_starts[clamped] + lane; entry < row_starts[clamped + 1]; entry += LANES) {
    const real exponent[1] = {real(bias[columns[entry]] - scale * costs[entry])};
    row.add(exponent, [&](int, int channel) {
      return MEAN_COST ? costs[entry] : values[columns[entry] * CHANNELS + channel];
    });
  }
  row.join_lanes<LANES>();
  if (lane == 0 && i < n) row.write(log_sums, means, unit.output + i);
}
