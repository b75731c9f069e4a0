"""Accuracy that is won back in place, judged on the runtime against eager PyTorch."""

import json
from pathlib import Path

import pytest
import torch
from support import Net, kinds, on_runtime, plan, sqnr
from torch import nn

import hetq
from hetq.cli import main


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


def with_loud_channels():
    """As in a trained transformer: a norm, and a linear layer, with a few huge channels."""

    def forward(m, x):
        return m.last(x + m.down(nn.functional.gelu(m.up(m.norm(x)))))

    norms = {"norm": nn.LayerNorm(64), "last": nn.LayerNorm(64)}
    net = Net(forward, up=nn.Linear(64, 128), down=nn.Linear(128, 64), **norms)
    net.norm.weight.data[:2] = 30
    net.up.weight.data[:, :2] /= 30
    net.up.bias.data[:3] = -40
    net.down.weight.data[:2] *= 12
    return net, [(torch.randn(32, 64),) for _ in range(8)]


def test_loud_channels_are_equalized_by_default_and_that_gains_6_db():
    net, data = with_loud_channels()
    plain, default = (verified(net, data[:4], target("int8", equalize=e)) for e in (False, None))
    assert measured(net, default, data[4:]) > measured(net, plain, data[4:]) + 6
    assert len(default.delegates) == len(plain.delegates)
    done = [each.nodes for each in default.findings if each.kind == "recovered"]
    assert {("linear",), ("linear", "linear_1")} <= set(done)
    # Every product still has a fixed 8-bit grid on each side.
    assert all(default.nodes[name].qparams.scales for name in ("linear", "linear_1"))


@pytest.mark.extras
def test_an_npu_is_offered_equalizing_with_its_measured_gain():
    net, data = with_loud_channels()
    plan = {
        "targets": {"npu": {"backend": "tosa"}, "cpu": target("none")},
        "default": "cpu",
        "rules": [{"target": "npu", "ops": ["linear", "gelu"]}],
    }
    with hetq.open((net, data[0]), data[:4], plan, eval_data=data[4:]) as project:
        before, found = project.verify(), {each.option: each for each in project.recoveries()}
        assert not found["equalize"].on and found["equalize"].gain_db > 6
        project.edit(found["equalize"].fix.plan)
        gain = project.verify().accuracy.sqnr_db - before.accuracy.sqnr_db
    assert gain == pytest.approx(found["equalize"].gain_db)


def test_the_command_writes_the_plan_with_the_recovery_that_helps(tmp_path, monkeypatch, capsys):
    net, data = mlp(), correlated(8)
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(net, data[0]), "model.pt2")
    torch.save(data, "data.pt")
    plan = {"targets": {"cpu": target(rounding="nearest")}, "default": "cpu"}
    Path("plan.json").write_text(json.dumps(plan))
    line = "recover model.pt2 --plan plan.json --data data.pt -o better.json --report report.json"
    monkeypatch.setattr("sys.argv", ["hetq", *line.split()])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert "Turn on compensated rounding" in capsys.readouterr().out
    better, report = (json.loads(Path(f"{n}.json").read_text()) for n in ("better", "report"))
    assert better["targets"]["cpu"]["options"] == {"rounding": "compensated"}
    assert [each["gain_db"] > 3 for each in report["recoveries"]] == [True]


def test_a_written_out_rms_norm_with_outliers_stays_in_float():
    def forward(m, x):
        return m.layer(m.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)))

    net = Net(forward, layer=nn.Linear(64, 64), gain=torch.rand(64))
    data = [(torch.randn(32, 64),) for _ in range(2)]
    for (x,) in data:
        x[0, 0] = 500
    assert measured(net, verified(net, data, target("int8")), data) > 25


def test_what_a_gelu_would_turn_to_zero_is_not_shown_as_an_error():
    net = Net(lambda m, x: m.b(nn.functional.gelu(m.a(x))), a=nn.Linear(16, 32), b=nn.Linear(32, 4))
    net.a.bias.data[:8] = -40
    data = [(torch.randn(4, 16),) for _ in range(6)]
    with hetq.open((net, data[0]), data, plan()) as project:
        assert any("GELU" in change for change in project.verify().nodes["linear"].changes)
        assert project.node_errors()["linear"].added_db > 30
