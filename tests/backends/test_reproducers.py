"""A reproducer runs where hetq cannot be imported, and says whether it shows the fault."""

import io
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support import Net, kinds, samples
from test_scripts import WITH_PYDANTIC
from torch import nn

import hetq
from hetq.backends import registry
from hetq.results.result import Finding

pytestmark = pytest.mark.extras
FAULTY = """
import os, sys
from hetq.backends.xnnpack import Xnnpack

class Stateful(Xnnpack):
    name = "stateful"

    def __init__(self, options, scheme):
        super().__init__(options, scheme)
        self.table = {"relu": 1}

    def partitioner(self):
        made = super().partitioner()
        made.transform_for_pre_decomposition = lambda program: self.look(program.graph) or program
        return made

    def look(self, graph):
        if any("sigmoid" in str(node.target) for node in graph.nodes):
            self.fail()

    def fail(self):
        raise ValueError(f"only {sorted(self.table)} have tables")

class BadQuantizer(Stateful):
    name = "bad-quantizer"
    partitioner = Xnnpack.partitioner

    def repair(self, module):
        return self.look(module.graph) or []

class Shy(Stateful):
    name = "shy"

    def fail(self):
        if "hetq.compile" in sys.modules:
            super().fail()

class Aborts(Stateful):
    name = "aborts"

    def fail(self):
        os.abort()
"""


def opened(target):
    net = Net(lambda m, x: m.a(x).sigmoid(), a=nn.Linear(32, 8))
    example = (torch.randn(16, 32),)
    plan = {"targets": {"npu": target}, "default": "npu"}
    return hetq.open((net, example), samples(example), plan)


def unpacked(archive, folder):
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    return (folder / "README.txt").read_text()


def run(folder):
    command = [sys.executable, "-c", WITH_PYDANTIC, folder / "reproduce.py"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Makes the reproducer of a faulty backend's finding, and gives its README."""
    monkeypatch.setattr(registry, "_from_files", {})
    (file := tmp_path / "faulty.py").write_text(FAULTY)
    registry.register_file(file)

    def made(backend, kind="backend-raised"):
        with opened({"backend": backend}) as project:
            return unpacked(project.reproducer(kinds(project.lower())[kind]), tmp_path / "out")

    return made


@pytest.mark.parametrize("backend", ["stateful", "bad-quantizer"])
def test_an_adapter_keeps_its_state_and_the_traceback_its_lines(faulty, tmp_path, backend):
    assert "It reproduces the fault: it raises the same exception" in faulty(backend)
    (tmp_path / "faulty.py").unlink()
    said = run(tmp_path / "out").stderr
    assert "only ['relu'] have tables" in said and "line 22, in fail" in said


def test_a_fault_that_does_not_show_is_not_claimed(faulty):
    assert "It does NOT reproduce the fault: it ends without an error" in faulty("shy")


def test_a_crash_is_reproduced(faulty):
    assert "It reproduces the fault: it dies" in faulty("aborts", "backend-crashed")


def test_wrong_values_are_reproduced(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_from_files", {})
    registry.register_file(Path(__file__).parents[1] / "engine/faulty_backends.py")
    with opened({"backend": "corrupts"}) as project:
        readme = unpacked(project.reproducer(kinds(project.verify())["miscompile"]), tmp_path)
    assert "It reproduces the fault: it computes wrong values" in readme


def of_a_sound_backend(target, folder):
    """The README, which ends with the script's output, for a fault that is not there."""
    claimed = Finding("error", "miscompile", ("linear",), "", reproducible=True)
    with opened(target) as project:
        readme = unpacked(project.reproducer(claimed), folder)
        grid = project.lower().nodes["linear"].input_qparams.get("inputs_0")
    assert "NOT reproduce the fault: it ends without an error" in readme, readme
    return readme, grid


def test_it_holds_the_targets_own_grid_and_for_a_built_in_no_adapter(tmp_path):
    options = {"observer": "percentile", "percentile": 99.0, "symmetric": True}
    _, grid = of_a_sound_backend({"backend": "xnnpack", "options": options}, tmp_path)
    nodes = torch.export.load(tmp_path / "model.pt2").graph.nodes
    first = next(node for node in nodes if "quantize_per_tensor" in str(node.target))
    assert first.args[1:3] == (grid.scales[0], 0) and not (tmp_path / "adapters").exists()


@pytest.mark.parametrize(
    ("backend", "scheme"),
    [("cortex-m", "int8"), ("openvino", "int8"), ("xnnpack", "int4-grouped"), ("tosa", "int8")],
)
def test_it_runs_what_it_compiles(backend, scheme, tmp_path):
    of_a_sound_backend({"backend": backend, "quantization": scheme}, tmp_path)
    assert float(run(tmp_path).stdout.split()[-2]) > 25


@pytest.mark.parametrize("backend", ["described", "vgf"])
def test_it_lowers_what_it_cannot_run(backend, tmp_path):
    readme, _ = of_a_sound_backend({"backend": backend}, tmp_path)
    assert "It lowers." in readme
