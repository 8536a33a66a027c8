import subprocess
import sys

import numpy as np
import pytest

import gpuot

torch = pytest.importorskip("torch")
losses = pytest.importorskip("gpuot.torch")
TIGHT = {"tol": 1e-11}


def tensors(*shapes):
    seeded = torch.Generator().manual_seed(0)
    return [
        (0.2 + torch.rand(shape, generator=seeded, dtype=torch.float64)).requires_grad_()
        for shape in shapes
    ]


def unit(*weights):
    return [(each / each.sum(-1, keepdim=True)).detach().requires_grad_() for each in weights]


@pytest.mark.parametrize(
    "loss",
    [
        lambda *k: losses.sample_loss(*k),
        lambda *k: losses.sample_loss(*k, "euclidean", 0.1, debias=True, **TIGHT),
        lambda *k: losses.sample_loss(*k, reg=0.1, unbalanced=1.0, debias=True, **TIGHT),
        lambda *k: losses.mmd_loss(*k),
        lambda *k: losses.mmd_loss(*k, "gaussian", sigma=0.4),
    ],
    ids=["exact", "divergence", "unbalanced", "energy", "gaussian"],
)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_losses_between_clouds(loss, batch):
    x, y, a, b = tensors((*batch, 4, 2), (3, 2), (4,), (*batch, 3))
    assert torch.autograd.gradcheck(loss, (x, y, *unit(a, b)), atol=1e-4)


def test_images_costs_and_plans():
    a, b, M, p, q = tensors((2, 3, 4), (3, 4), (3, 4), (3,), (4,))
    assert torch.autograd.gradcheck(
        lambda *k: losses.grid_loss(*k, reg=1.0, debias=True, normalize=True, batch=True, **TIGHT),
        (a, b),
    )
    assert torch.autograd.gradcheck(lambda *k: losses.cost_loss(*k, 0.2, **TIGHT), (M, *unit(p, q)))
    assert torch.autograd.gradcheck(
        lambda *k: losses.plan(*k, 0.2, **TIGHT), (M, *unit(p, q)), atol=1e-4
    )


def test_geomloss_conventions_and_warm_starts(monkeypatch):
    x = torch.rand(60, 2, generator=torch.Generator().manual_seed(0)).requires_grad_()
    y, starts, solve = x.detach() + torch.tensor([0.3, 0.4]), [], losses.solve_sample
    monkeypatch.setattr(
        losses, "solve_sample", lambda **k: starts.append(k["potentials_init"]) or solve(**k)
    )
    loss = losses.SamplesLoss("sinkhorn", p=2, blur=0.1)
    value = loss(x, y)
    value.backward()
    assert value.dtype == x.grad.dtype == torch.float32
    assert value.item() == pytest.approx(0.5**2 / 2, rel=1e-4)
    np.testing.assert_allclose(x.grad * 60, np.tile([-0.3, -0.4], (60, 1)), atol=1e-3)
    loss(x, y + 0.01), loss(x, y.flip(0))
    assert [start is not None for start in starts] == [False, True, False]
    wanted = gpuot.divergences.mmd(x.detach(), y, kernel="gaussian", sigma=0.1) / 2
    assert losses.SamplesLoss("gaussian", blur=0.1)(x, y).item() == pytest.approx(wanted, rel=1e-5)


def test_importing_gpuot_does_not_import_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, gpuot; assert 'torch' not in sys.modules"], check=True
    )
