"""Accuracy that is won back in place, judged on the runtime against eager PyTorch."""

import pytest
import torch
from support import Net, kinds, on_runtime, sqnr
from torch import nn

import hetq


def target(scheme="int4-grouped", backend="xnnpack", **options):
    return {"backend": backend, "quantization": scheme, "options": options}


def verified(net, data, chosen, **more):
    plan = {"targets": {"only": chosen}, "default": "only", **more}
    with hetq.open((net, data[0]), data, plan) as project:
        result = project.verify()
    assert result.accuracy, result.findings[0]
    return result


def measured(net, result, data):
    run = on_runtime(result.pte)
    return sqnr(torch.cat([net(*x) for x in data]), torch.cat([run(*x)[0] for x in data]))


def correlated(count, rows=32, width=64):
    """As real activations are: a few directions carry most of the power."""
    mixing = torch.randn(width, width) * 0.8 ** torch.arange(width)[:, None]
    return [(torch.randn(rows, width) @ mixing,) for _ in range(count)]


def mlp():
    return Net(lambda m, x: m.b(m.a(x).relu()), a=nn.Linear(64, 96), b=nn.Linear(96, 32))


def test_compensated_rounding_is_the_default_at_4_bits_and_halves_the_noise():
    net, data = mlp(), correlated(12)
    nearest, default = (verified(net, data[:8], t) for t in (target(rounding="nearest"), target()))
    assert measured(net, default, data[8:]) > measured(net, nearest, data[8:]) + 3
    assert len(default.pte) == len(nearest.pte)
    assert kinds(default)["recovered"].nodes == ("linear", "linear_1")
    assert "recovered" not in kinds(nearest)


def test_a_rounding_that_does_not_help_on_unseen_samples_is_dropped():
    net = Net(lambda m, x: m.a(x), a=nn.Linear(64, 64))
    data = [*correlated(7, rows=1024), (torch.randn(1024, 64),)]
    assert "recovered" not in kinds(verified(net, data, target()))


def test_a_layer_is_rounded_alike_in_every_plan():
    net, data = mlp(), correlated(8)
    whole = verified(net, data, target())
    targets = {"only": target(), "other": target(percentile=99)}
    cut = verified(
        net, data, target(), targets=targets, rules=[{"target": "other", "ops": ["relu"]}]
    )
    assert len(cut.delegates) == 3
    assert sqnr(*(on_runtime(each.pte)(*data[0])[0] for each in (whole, cut))) > 80


CONVOLUTIONS = {
    "strided": lambda: nn.Conv2d(8, 16, 3, 2, 1),
    "grouped": lambda: nn.Conv2d(8, 16, 3, padding="same", dilation=2, groups=2),
    "with a norm": lambda: nn.Sequential(nn.Conv2d(8, 16, (1, 3)), nn.BatchNorm2d(16)),
    "1-d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(8, 16, 5, 2)),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_is_compensated_on_its_targets_own_grid(name):
    net = Net(lambda m, x: m.layer(x), layer=CONVOLUTIONS[name]())
    smooth = (
        nn.functional.interpolate(torch.randn(1, 8, 3, 3), 12, mode="bilinear") for _ in range(8)
    )
    data, ops = [(x,) for x in smooth], ["conv1d", "conv2d", "flatten"]
    nearest, default = (
        verified(net, data, target("a8w4", "described", ops=ops, rounding=rounding))
        for rounding in ("nearest", None)
    )
    assert default.accuracy.sqnr_db > nearest.accuracy.sqnr_db + 3
    grids = [g for n in default.nodes.values() for g in n.input_qparams.values() if g.axis == 0]
    assert [(grid.qmax, len(grid.scales)) for grid in grids[:1]] == [(7, 16)]
