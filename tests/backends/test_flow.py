"""A backend's own steps around its partitioner."""

import pytest
import torch
from support import Net, on_runtime, samples
from test_exports import run_script
from test_scripts import WITH_PYDANTIC
from torch import nn

import hetq
from hetq.backends import registry
from hetq.conformance import check_backend
from hetq.jobs.pool import Workers

# Only with every step does XNNPACK get an op that it takes: sinh → cosh → hardtanh.
STEPS = """
from contextlib import contextmanager
from hetq.backends.xnnpack import Xnnpack

class Steps(Xnnpack):
    name = "steps"
    inside = False

    @contextmanager
    def context(self):
        self.inside = True
        yield
        assert self.finished

    def before_edge(self, program):
        import torch

        assert self.inside
        for node in program.graph.nodes:
            if node.target == torch.ops.aten.sinh.default:
                node.target = torch.ops.aten.cosh.default
        return program

    def edge_passes(self, program):
        from executorch.exir.dialects._ops import ops
        from executorch.exir.pass_base import ExportPass

        class Replace(ExportPass):
            def call_operator(self, op, args, kwargs, meta):
                if op == ops.edge.aten.cosh.default:
                    op, args = ops.edge.aten.hardtanh.default, (args[0], -1e4, 1e4)
                return super().call_operator(op, args, kwargs, meta)

        return [Replace()]

    def after_lowering(self, program):
        self.finished = True
"""


@pytest.mark.extras
def test_each_step_is_taken_by_hetq_and_by_the_exported_script(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_from_files", {})
    (file := tmp_path / "steps.py").write_text(STEPS)
    registry.register_file(file)
    net = Net(lambda m, x: m.b(m.a(x).sinh()), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    # So near zero, sinh is the identity that the passes make of it.
    net.a.weight.data *= 1e-3
    net.a.bias.data *= 1e-3
    example = (torch.randn(1, 4),)
    plan = {"targets": {"it": {"backend": "steps", "quantization": "none"}}, "default": "it"}
    with hetq.open((net, example), samples(example), plan) as project:
        result = project.verify()
        assert result.ok and {node.actual for node in result.nodes.values()} == {"it"}
        assert len(result.delegates) == 1
        made = run_script(project, tmp_path, WITH_PYDANTIC)
    assert b"aten::sinh" not in made and b"aten::cosh" not in made
    assert torch.equal(on_runtime(made)(*example)[0], on_runtime(result.pte)(*example)[0])


def test_a_kernel_backend_is_told_that_it_has_no_such_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_from_files", {})
    (file := tmp_path / "idle.py").write_text(
        "from hetq.backends.cortex_m import CortexM\n"
        "class Idle(CortexM):\n    name = 'idle'\n    def edge_passes(self, program): return []\n"
    )
    registry.register_file(file)
    first = check_backend("idle")[0]
    assert first.outcome == "failed" and "edge_passes() would never be called" in first.message


@pytest.mark.extras
def test_a_job_that_turns_mkldnn_off_leaves_it_on_for_the_next():
    mkldnn, workers = "__import__('torch').backends.mkldnn", Workers(1)
    turn_off = f"setattr({mkldnn}, 'enabled', False) or {mkldnn}.enabled"
    try:
        assert workers.submit(eval, turn_off).result() is False
        assert workers.submit(eval, f"{mkldnn}.enabled").result() is True
    finally:
        workers.shutdown()
