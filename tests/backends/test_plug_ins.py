"""The example package, and what the conformance check tells a vendor."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from support import Net, samples
from torch import nn

import hetq
from hetq.backends import registry
from hetq.conformance import check_backend

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def files(monkeypatch):
    """Backends that a test registers are gone after it."""
    monkeypatch.setattr(registry, "_from_files", {})
    return registry.register_file


@pytest.fixture
def examples(files, tmp_path):
    """By a file, as the warm workers cannot see a package that is installed after they start."""
    file = tmp_path / "npus.py"
    file.write_text(
        f"import sys\nsys.path.append({str(EXAMPLES)!r})\n"
        "from hetq_example_npus import npu_a, npu_b\n"
        "class A(npu_a.NpuA): pass\nclass B(npu_b.NpuB): pass\n"
    )
    files(file)


def test_each_region_has_its_own_algorithms_qparams(examples, tmp_path):
    def stage(inputs):
        return nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1), nn.ReLU())

    module = Net(lambda m, x: m.c(m.b(m.a(x))), a=stage(3), b=stage(8), c=stage(8))
    example = (torch.randn(1, 3, 8, 8),)
    plan = json.loads((EXAMPLES / "plan.json").read_text())
    plan["rules"] = [{"target": "npu_a", "modules": ["a"]}, {"target": "npu_b", "modules": ["b"]}]
    with hetq.open((module, example), samples(example), plan) as project:
        result = project.build(tmp_path / "out.pte")
    program = deserialize_pte_binary((tmp_path / "out.pte").read_bytes()).program
    ids = [delegate.id for delegate in program.execution_plan[0].delegates]
    assert ids == ["NpuABackend", "NpuBBackend", "XnnpackBackend"]
    assert result.accuracy.measured_on == "simulated" and result.accuracy.sqnr_db > 18

    def algorithm(grid):
        if len(grid.scales) == 1 and math.log2(grid.scales[0]).is_integer():
            return "npu_a"
        return {7: "npu_b", 32767: "npu_b", 127: "cpu"}[grid.qmax]

    for conv, relu in zip(*(list(result.nodes.values())[i::2] for i in (0, 1)), strict=True):
        grids = [g for g in (*conv.input_qparams.values(), relu.qparams) if g.dtype != "int32"]
        assert [algorithm(grid) for grid in grids] == [conv.actual] * 3

    weight = module.b[0].weight.detach().flatten(1)
    chosen = torch.tensor(result.nodes["conv2d_1"].input_qparams["b.0.weight"].scales)[:, None]
    errors = [
        ((weight / step).round().clamp(-7, 7) * step - weight).square().sum()
        for step in (chosen, weight.abs().amax(1, keepdim=True) / 7)
    ]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("name", ["npu-a", "npu-b"])
def test_the_examples_conform_and_are_short(examples, name):
    assert [check for check in check_backend(name) if check.outcome == "failed"] == []
    sources = (EXAMPLES / "hetq_example_npus" / name.replace("-", "_")).glob("*.py")
    assert sum(len(path.read_text().splitlines()) for path in sources) < 100


@pytest.mark.extras
def test_the_installed_package_is_listed_and_builds_the_demo(tmp_path):
    install = ["uv", "pip", "install", "-q", "--no-deps", "--python", sys.executable]
    subprocess.run([*install, "--target", tmp_path / "site", EXAMPLES], check=True)

    def python(*arguments):
        env = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, env=env, cwd=tmp_path, check=True, capture_output=True
        ).stdout

    listed = {info["name"]: info for info in json.loads(python("-m", "hetq", "backends", "--json"))}
    assert "candidates" in listed["npu-b"]["options"]["properties"] and listed["npu-a"]["compiles"]
    python("-m", "hetq", "build", "demo:digits", "--plan", EXAMPLES / "plan.json", "-o", "a.pte")
    pte = (tmp_path / "a.pte").read_bytes()
    assert all(name in pte for name in (b"NpuABackend", b"NpuBBackend", b"XnnpackBackend"))


ADAPTER = """
from hetq.backends.xnnpack import Xnnpack
class Vendor(Xnnpack):
    name = "vendor"
    schemes = {"int8": ""}
"""
MISTAKES = {
    "runs_on = 'reference'": ("declare", "must define run()"),
    "activations = {'int9': 'int8'}": ("declare", "int9"),
    "schemes = {}": ("declare", "does not define schemes"),
    "import torch": ("import", "imports torch"),
    "def quantizer(self): return 'mine'": ("create", "returns a str"),
    "def partitioner(self): return 1 / 0": ("create", "raises ZeroDivisionError"),
    "def partitioner(self): return None": ("compile", "makes no delegate"),
    "def repair(self, graph): raise KeyError('table')": ("compile", "KeyError"),
    "activations = {'int8': 'int16'}": ("quantize", "Activations are int8"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_check_names_a_vendors_mistake(files, tmp_path, mistake):
    (tmp_path / "vendor.py").write_text(f"{ADAPTER}    {mistake}\n")
    files(tmp_path / "vendor.py")
    [failed] = [check for check in check_backend("vendor") if check.outcome == "failed"]
    step, words = MISTAKES[mistake]
    assert failed.step == step and words in failed.message
