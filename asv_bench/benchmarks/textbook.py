"""The baseline for Benamou-Brenier: Papadakis, Peyré and Oudet's Douglas-Rachford, on one level."""

import numpy as np
from scipy import fft


def _mean(field, axis):
    return (np.delete(field, 0, axis) + np.delete(field, -1, axis)) / 2


def _spread(field, axis):
    """The adjoint of `_mean`."""
    return _mean(np.pad(field, [(int(k == axis),) * 2 for k in range(3)]), axis)


def _kinetic_prox(centred, step):
    mass, *momenta = centred
    squares, root = sum(m**2 for m in momenta), np.maximum(mass, 0) + step
    for _ in range(8):  # Newton, on (root - mass) (root + step)^2 = step |m|^2 / 2
        excess = (root - mass) * (root + step) ** 2 - step * squares / 2
        root = np.maximum(
            root - excess / np.maximum((root + step) * (3 * root + step - 2 * mass), step**2), 0
        )
    return [root, *(m * root / (root + step) for m in momenta)]


def douglas_rachford(a, b, steps, step):
    """Yields W2 squared, in pixels, after each iteration. The images are square and of mass 1."""
    side, shape = len(a), (steps, *a.shape)
    waves = [np.square(2 * n * np.sin(np.pi * np.arange(n) / (2 * n))) for n in shape]
    eigenvalues = sum(np.meshgrid(*waves, indexing="ij", sparse=True))
    eigenvalues.flat[0] = np.inf
    means = [_mean(np.eye(n + 1), 0) for n in shape]
    inverses = [np.linalg.inv(np.eye(len(mean.T)) + mean.T @ mean) for mean in means]

    def conserving(fields):
        fields = [field.copy() for field in fields]
        fields[0][0], fields[0][-1] = a * side**2, b * side**2
        fields[1][:, [0, -1]] = fields[2][:, :, [0, -1]] = 0
        leak = sum(
            n * np.diff(f, axis=k) for k, (n, f) in enumerate(zip(shape, fields, strict=True))
        )
        potential = fft.idctn(fft.dctn(leak) / eigenvalues)
        for k, (n, field) in enumerate(zip(shape, fields, strict=True)):
            np.moveaxis(field, k, 0)[1:-1] += n * np.moveaxis(np.diff(potential, axis=k), k, 0)
        return fields

    def consistent(both):
        sums = [both[k] + _spread(both[3 + k], k) for k in range(3)]
        fields = [np.moveaxis(np.tensordot(inverses[k], sums[k], (1, k)), 0, k) for k in range(3)]
        return fields + [_mean(fields[k], k) for k in range(3)]

    times = np.linspace(0, side**2, steps + 1)[:, None, None]
    still = [np.zeros((steps, side + 1, side)), np.zeros((steps, side, side + 1))]
    state = conserving([times[::-1] * a + times * b, *still])
    state += [_mean(state[k], k) for k in range(3)]
    while True:
        near = consistent(state)
        reflected = [2 * x - z for x, z in zip(near, state, strict=True)]
        moved = conserving(reflected[:3]) + _kinetic_prox(reflected[3:], step)
        state = [z + 1.8 * (y - x) for z, y, x in zip(state, moved, near, strict=True)]
        yield side**2 * np.mean((moved[4] ** 2 + moved[5] ** 2) / np.maximum(moved[3], 1e-300))
