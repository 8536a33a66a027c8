// The updates on a staggered grid: see gpuot/backends/staggered.py. A thread takes one cell of one
// frame or layer. Macro: NEWTON_STEPS.

struct Copy {
  Index axis, stride, behind, before;
  __device__ Copy(const Index* row) : axis(row[0]), stride(row[1]), behind(row[2]), before(row[3]) {}
};

extern "C" __global__ void __launch_bounds__(THREADS)
relax(real* __restrict__ slopes, real* __restrict__ rises, real* __restrict__ pressure,
      const real* __restrict__ faces, const real* __restrict__ caps,
      const Index* __restrict__ copies, real rate, const real* __restrict__ potential, real step,
      Index count, Index layers, Index cells) {
  const Index at = Index(blockIdx.x) * THREADS + threadIdx.x, frame = at / cells, cell = at % cells;
  if (frame >= layers + (rate != 0)) return;
  real root = pressure[at], squares = 0;
  const real kept = 1 / (1 + root);
  for (Index c = 0; c < count; ++c) {
    const Copy copy(copies + 4 * c);
    const Index layer = frame - copy.before, low = cell - copy.behind * copy.stride;
    if (layer < 0 || layer >= layers || low < 0 || low + copy.stride >= cells) continue;
    const real face = faces[copy.axis * cells + low], *ends = potential + layer * cells + low;
    real& slope = slopes[(frame * count + c) * cells + cell];
    slope += step * (fabs(face) * (ends[copy.stride] - ends[0]) - (face > 0 ? kept : 1) * slope);
    if (face > 0) squares += slope * slope;
  }
  if (rate == 0) pressure[at] = fmax(real(sqrt(squares) - 1), real(0));
  if (frame == 0 || frame == layers) return;
  const real rise = rises[at] += step * (rate * (potential[at] - potential[at - cells]) - rises[at] + root);
  for (int k = 0; k < NEWTON_STEPS; ++k) {
    const real share = 1 / (1 + root), energy = squares * share * share;
    root = fmax(root + (rise - root + energy / 2) / (1 + energy * share), real(0));
  }
  pressure[at] = root < caps[cell] ? root : caps[cell];
}

extern "C" __global__ void __launch_bounds__(THREADS)
diverge(const real* __restrict__ slopes, const real* __restrict__ rises,
        const real* __restrict__ pressure, const real* __restrict__ faces,
        const real* __restrict__ caps, const Index* __restrict__ copies, real rate,
        real* __restrict__ totals, Index count, Index layers, Index cells) {
  const Index at = Index(blockIdx.x) * THREADS + threadIdx.x, layer = at / cells, cell = at % cells;
  if (layer >= layers) return;
  real total = rises[at];
  if (rate != 0)
    total = rate * (total - rises[at + cells] + 2 * (pressure[at + cells] - pressure[at]));
  for (Index c = 0; c < count; ++c) {
    const Copy copy(copies + 4 * c);
    const auto flux = [&](Index low) -> real {
      if (low < 0 || low + copy.stride >= cells) return 0;
      const Index frame = layer + copy.before, owner = low + copy.behind * copy.stride;
      const real face = faces[copy.axis * cells + low], own = pressure[frame * cells + owner];
      return face * slopes[(frame * count + c) * cells + owner] * (face > 0 ? (1 - own) / (1 + own) : -1);
    };
    total += flux(cell - copy.stride) - flux(cell);
  }
  totals[at] = total;
}
