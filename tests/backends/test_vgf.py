import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import TARGETS, Net, cnn, kinds, samples, stock_pte, stock_quantized, transformer
from torch import nn

import hetq
from hetq.backends import DelegateCode, registry
from hetq.backends.arm import vgf_emulation
from hetq.plan import Target

pytestmark = pytest.mark.extras


def test_the_converted_bytes_run_and_not_their_tosa():
    assert vgf_emulation.missing() is None
    backend = registry.adapter(Target(backend="vgf")).create()
    net, example = nn.Linear(4, 4).eval(), (torch.randn(2, 4),)
    quantized = stock_quantized(net, example, [example], backend.quantizer())
    pte = stock_pte(quantized, example, backend.partitioner())
    code = DelegateCode("VgfBackend", b"", [], runnable=b"no TOSA", pte=lambda: pte)
    before = dict(os.environ)
    torch.testing.assert_close(
        backend.run(code, example)[0], quantized(*example), atol=0.03, rtol=0
    )
    assert os.environ == before
    with pytest.raises(RuntimeError):
        backend.run(replace(code, pte=lambda: pte[: len(pte) // 2]), example)


def two_ways():
    net = Net(lambda m, x, y: (m.b(x) + y, (y * y).sigmoid()), b=nn.Conv2d(3, 3, 1))
    return net, (torch.randn(1, 3, 4, 5), torch.randn(1, 3, 4, 5))


@pytest.mark.parametrize("make", [cnn, transformer, two_ways])
def test_emulation_agrees_with_the_reference_model(make):
    made = make()
    data, found = samples(made[1], 3), []
    for backend in ("vgf", "tosa"):
        targets = {"cpu": TARGETS["cpu"], "gpu": {"backend": backend}}
        rules = [] if make is two_ways else [{"target": "cpu", "modules": ["a"]}]
        with hetq.open(
            made, data, {"targets": targets, "default": "gpu", "rules": rules}
        ) as project:
            result = project.verify()
        assert result.ok and "imprecise" not in kinds(result)
        assert result.accuracy.measured_on == "reference"
        found.append(result.accuracy.sqnr_db)
    assert found[0] == pytest.approx(found[1], abs=0.5)


def test_without_lavapipe_the_tosa_runs_and_the_listing_says_what_to_install(tmp_path):
    def backends(*arguments, **variables):
        command = [sys.executable, "-m", "hetq", "backends", *arguments]
        env = os.environ | variables
        return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout

    def note(**variables):
        return next(i for i in json.loads(backends("--json", **variables)) if i["name"] == "vgf")[
            "note"
        ]

    assert "from the VGF itself" in note()
    assert "apt install mesa-vulkan-drivers" in note(XDG_DATA_DIRS=str(tmp_path))
    checked = backends("--check", "vgf", XDG_DATA_DIRS=str(tmp_path), COLUMNS="400")
    assert checked.count("on Arm's reference model") == 2
