"""A reproducer quantizes as its target does, where hetq cannot be imported."""

import subprocess
import sys

import pytest
import torch
from test_exports import WITHOUT_HETQ
from torch import nn

from hetq.backends import registry
from hetq.export.reproducer import stock_flow
from hetq.plan import Target

SHOW_GRID = """
first = next(n for n in module.graph.nodes if "quantize_per_tensor" in str(n.target))
print(*first.args[1:3])
"""


def run(folder, target, more=""):
    sample = (torch.rand(64, 32),)
    sample[0][0, 0] = 5.1
    program = torch.export.export(Pair().eval(), sample)
    torch.export.save(program, folder / "model.pt2")
    torch.save([sample], folder / "samples.pt")
    (folder / "reproduce.py").write_text(stock_flow(registry.adapter(target), False) + more)
    # Core ML's and OpenVINO's own packages need pydantic.
    hiding = WITHOUT_HETQ.replace('"pydantic", ', "")
    command = [sys.executable, "-c", hiding, folder / "reproduce.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.splitlines()


class Pair(nn.Linear):
    """It returns a tuple, as a region does."""

    def __init__(self):
        super().__init__(32, 8)

    def forward(self, x):
        return (super().forward(x),)


def test_it_has_the_targets_observer_and_symmetry(tmp_path):
    options = {"observer": "percentile", "percentile": 99.9, "symmetric": True}
    scale, zero = run(tmp_path, Target(backend="xnnpack", options=options), SHOW_GRID)[-1].split()
    assert float(scale) == pytest.approx(1 / 127.5, rel=0.02) and zero == "0"


@pytest.mark.extras
@pytest.mark.parametrize(
    ("backend", "scheme"),
    [("cortex-m", "int8"), ("openvino", "int8"), ("xnnpack", "int4-grouped"), ("tosa", "int8")],
)
def test_it_runs_what_it_compiles(backend, scheme, tmp_path):
    target = Target(backend=backend, quantization=scheme, options={"observer": "min-max"})
    assert float(run(tmp_path, target)[-1].split()[-2]) > 25


@pytest.mark.extras
@pytest.mark.parametrize("backend", ["described", "qnn", "vgf"])
def test_it_lowers_what_it_cannot_run(backend, tmp_path):
    assert run(tmp_path, Target(backend=backend))[-1] == "It lowers."
