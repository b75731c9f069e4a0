import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import TARGETS, Net, cnn, kinds, on_runtime, samples, sqnr, transformer
from torch import nn

import hetq
from hetq.backends import registry
from hetq.backends.qnn import libraries
from hetq.conformance import check_backend


def alone(backend, scheme=None, **options):
    target = {"backend": backend, "quantization": scheme, "options": options}
    return {"targets": {"it": target}, "default": "it"}


def verified(made, plan, data=None):
    with hetq.open(made, data or samples(made[1]), plan) as project:
        return project.verify()


def test_listing_backends_imports_none_of_them():
    script = (
        "import runpy, sys\nsys.argv[1:] = ['backends', '--json']\n"
        "try: runpy.run_module('hetq', run_name='__main__')\n"
        "finally: assert not {'torch', 'openvino', 'nncf', 'coremltools'} & set(sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    able = {i["name"]: (i["quantizes"], i["compiles"], i["runs"]) for i in json.loads(printed)}
    assert able["xnnpack"] == (True, True, True)
    assert able["vulkan"] == (True, True, False)
    assert able["described"] == (True, False, False)
    assert able["qnn"] == (True, *[libraries.find().folder is not None] * 2)


@pytest.mark.extras
@pytest.mark.parametrize("info", registry.describe(), ids=lambda info: info.name)
def test_conforms_in_every_step_that_the_listing_claims(info):
    assert not info.missing
    checks = check_backend(info.name)
    assert [check for check in checks if check.outcome == "failed"] == []
    passed = {check.step for check in checks if check.outcome == "passed"}
    claimed = [info.quantizes, info.compiles, info.runs]
    assert [step in passed for step in ("quantize", "compile", "run")] == claimed


@pytest.mark.extras
@pytest.mark.parametrize(
    ("backend", "function", "words"),
    [
        ("vulkan", lambda x: x.cumsum(1), "Vulkan has no cumsum operator"),
        ("openvino", lambda x: x.acosh().lgamma(), "OpenVINO has no lgamma operator"),
        ("coreml", lambda x: x.reshape(1, 1, 2, 2, 2, 1).sin(), "rank"),
    ],
)
def test_a_rejection_has_the_backends_reason(backend, function, words):
    made = Net(lambda m, x: function(x)), (torch.rand(1, 8) + 1,)
    with hetq.open(made, [made[1]], alone(backend, "none")) as project:
        *_, last = project.predict().nodes.values()
    assert last.actual == "portable" and words in last.reason


@pytest.mark.extras
@pytest.mark.parametrize(
    ("backend", "guards"),
    [
        ("openvino", "os.environ['NNCF_CI'] == os.environ['OPENVINO_TELEMETRY_OPTOUT'] == '1'"),
        ("qnn", "os.environ['QNN_SDK_ROOT'] == ''"),
    ],
)
def test_no_telemetry_and_no_download(backend, guards, tmp_path):
    """The hook ends the process before any connection is made."""
    script = f"""
import os, sys
def refuse(event, details):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        os._exit(9)
sys.addaudithook(refuse)
from hetq.backends import registry
from hetq.plan import Target
backend = registry.adapter(Target(backend={backend!r})).create()
assert backend.quantizer() and backend.partitioner() and {guards}
"""
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], check=True, env=env)
    assert not (tmp_path / "intel").exists()


@pytest.mark.extras
@pytest.mark.parametrize("make", [cnn, transformer])
def test_openvino_is_right_by_default(make):
    result = verified(make(), alone("openvino"))
    assert result.ok and "imprecise" not in kinds(result)
    assert result.accuracy.measured_on == "runtime" and result.accuracy.sqnr_db > 28


@pytest.mark.extras
def test_openvino_meets_an_integer_neighbour_in_float():
    plan = {
        "targets": {"cpu": TARGETS["cpu"], "ov": {"backend": "openvino"}},
        "default": "cpu",
        "rules": [{"target": "ov", "modules": ["b"]}],
    }
    result = verified(cnn(), plan)
    assert result.ok and {boundary.kind for boundary in result.boundaries} == {"float"}


@pytest.mark.pretrained
def test_resnet_over_openvino_and_xnnpack(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    models = __import__("models")
    (module, example), data = models.resnet18(), models.samples("resnet18", 16)
    plan = {
        "targets": {"cpu": TARGETS["cpu"], "ov": {"backend": "openvino"}},
        "default": "cpu",
        "rules": [{"target": "ov", "modules": ["layer2", "layer3"]}],
    }
    result = verified((module, example), plan, data)
    assert [delegate.target for delegate in result.delegates] == ["cpu", "ov", "cpu"]
    run = on_runtime(result.pte)
    got, wanted = torch.cat([run(*s)[0] for s in data]), torch.cat([module(*s) for s in data])
    assert sqnr(wanted, got) >= 30


def mlp():
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 20), nn.LayerNorm(20), nn.Linear(20, 8)
    return nn.Sequential(*layers).eval(), (torch.randn(2, 3, 64),)


def test_grouped_weights_have_four_bits_where_the_groups_divide():
    result = verified(mlp(), alone("xnnpack", "int4-grouped", group_size=64))
    assert result.ok and "imprecise" not in kinds(result) and result.accuracy.sqnr_db > 15
    grids = [
        next(grid for grid in result.nodes[name].input_qparams.values() if not grid.dynamic)
        for name in ("linear", "linear_1", "linear_2")
    ]
    assert [(g.qmax, len(g.scales)) for g in grids] == [(7, 128), (7, 40), (127, 8)]


def test_fp16_halves_the_weights_and_is_not_taken_for_a_miscompile():
    made = mlp()
    half, single = (verified(made, alone("xnnpack", scheme)) for scheme in ("fp16", "none"))
    assert half.ok and "imprecise" not in kinds(half) and 45 < half.accuracy.sqnr_db < 80
    assert len(half.pte) < 0.6 * len(single.pte)
    assert half.nodes["linear"].actual == half.nodes["relu"].actual == "it"


@pytest.mark.parametrize("backend", ["xnnpack", "tosa", "described"])
def test_a_target_chooses_its_observer_symmetry_and_weight_grids(backend):
    made = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU()).eval(), (torch.randn(1, 3, 32, 32),)
    data = [(torch.rand(1, 3, 32, 32),)]
    data[0][0][0, 0, 0, 0] = 5.1

    def grids(**options):
        result = verified(made, alone(backend, **options), data)
        assert result.ok
        return list(result.nodes["conv2d"].input_qparams.values())[:2]

    activation, weight = grids(observer="min-max")
    assert activation.scales[0] == pytest.approx(5.1 / 255) and len(weight.scales) == 4
    assert activation.zero_points == (-128,)
    activation, weight = grids(observer="min-max", symmetric=True, per_channel=False)
    assert activation.zero_points == (0,) and len(weight.scales) == 1
    activation, _ = grids(observer="percentile", percentile=99.9)
    assert activation.scales[0] == pytest.approx(1 / 255, rel=0.02)
