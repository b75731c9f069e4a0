"""Operators from a library of the user's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import own_operators
import pytest
import torch
from executorch.exir._serialize import _deserialize_pte_binary
from support import TARGETS, Counting, Net, kinds, on_runtime, plan, samples, sqnr
from torch import nn

import hetq
from hetq.jobs import operators

LIBRARY = Path(own_operators.__file__)


@pytest.fixture(autouse=True)
def named(monkeypatch):
    """What a test names is forgotten after it."""
    monkeypatch.setattr(operators, "_libraries", {})
    monkeypatch.setattr(sys, "path", [*sys.path])
    hetq.load_operators("own_operators")


def model(middle=own_operators.softmax):
    net = Net(lambda m, x: middle(m.b(middle(m.a(x)))), a=nn.Linear(8, 8), b=nn.Linear(8, 4))
    return net, (torch.randn(2, 8),)


def test_one_without_a_host_kernel_is_built_listed_and_said_to_have_run_in_torch():
    net, example = model()
    with hetq.open((net, example), samples(example), plan()) as project:
        result, costs = project.verify(), project.costs()
    assert result.accuracy.measured_on == "simulated" and 25 < result.accuracy.sqnr_db < 60
    assert kinds(result)["custom-op"].nodes == ("softmax", "softmax_1")
    assert result.needs.kernels["own"] == ("own::softmax.out",)
    [method] = _deserialize_pte_binary(result.pte).program.execution_plan
    assert [(op.name, op.overload) for op in method.operators] == [("own::softmax", "out")]
    assert [span.host for span in costs.spans if span.kind == "portable"] == [None, None]


def test_what_executorch_cannot_call_is_refused_with_the_next_step():
    def bumped(x):
        own_operators.bump(x)
        return x

    with pytest.raises(hetq.InputError, match=r"own\.bump\.default, which writes to an argument"):
        hetq.open(model(bumped)).predict(wait=False)
    with hetq.open(model(lambda x: own_operators.halves(x, 2.0)[1]), plan=plan("float")) as project:
        message = kinds(project.verify())["no-kernel"].message
    assert "define('own::halves.out', '(Tensor x, float factor, *, Tensor(a!) out0, " in message


@pytest.mark.extras
def test_a_backend_that_has_it_takes_it():
    npu = {"backend": "described", "options": {"ops": ["linear", "softmax"]}}
    net, example = model()
    with hetq.open((net, example), samples(example), plan("npu") | {"targets": {"npu": npu}}) as it:
        result = it.verify()
    assert result.ok and "custom-op" not in kinds(result)
    assert [len(delegate.nodes) for delegate in result.delegates] == [4]


@pytest.mark.extras
def test_one_with_a_host_kernel_is_measured_on_the_runtime():
    hetq.load_operators("executorch.extension.llm.custom_ops.custom_ops")
    net = Net(lambda m, x: torch.ops.llama.custom_sdpa(m.a(x), x, x, 0), a=nn.Linear(8, 8))
    example = (torch.randn(1, 4, 2, 8),)
    with hetq.open((net, example), plan=plan("float")) as project:
        result = project.verify()
    assert result.accuracy.measured_on == "runtime" and "custom-op" not in kinds(result)
    assert result.needs.kernels["llama"] == ("llama::custom_sdpa.out",)
    assert sqnr(net(*example), on_runtime(result.pte)(*example)[0]) > 80


@pytest.mark.extras
def test_results_are_cached_by_the_libraries_and_an_edit_of_one_is_noticed(tmp_path):
    source = model()

    def lowerings():
        with hetq.open(source, plan=plan("float"), executor=(counting := Counting())) as project:
            project.lower()
        return len(counting.lowered)

    lowerings()
    assert lowerings() == 0
    (tmp_path / "more_operators.py").write_text("import own_factor")
    (tmp_path / "own_factor.py").write_text("FACTOR = 2")
    hetq.load_operators(tmp_path / "more_operators.py")
    assert lowerings() == 1
    (tmp_path / "own_factor.py").write_text("FACTOR = 3")
    with pytest.raises(hetq.InputError, match="more_operators have changed"):
        hetq.load_operators(tmp_path / "more_operators.py")


def test_a_file_may_call_only_the_operators_that_a_named_library_defines(tmp_path):
    @torch.library.custom_op("own::unnamed", mutates_args=())
    def unnamed(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    unnamed.register_fake(torch.empty_like)
    torch.export.save(torch.export.export(*model(unnamed)), tmp_path / "model.pt2")
    with pytest.raises(hetq.InputError, match=r"own\.unnamed.*--operators LIBRARY"):
        hetq.open(tmp_path / "model.pt2")
    with pytest.raises(hetq.InputError, match="Cannot load operators from nowhere: ModuleNot"):
        hetq.load_operators("nowhere")


@pytest.mark.extras
def test_the_command_line_names_the_library_of_a_file(tmp_path):
    torch.export.save(torch.export.export(*model()), tmp_path / "model.pt2")
    (tmp_path / "plan.json").write_text(json.dumps({"targets": TARGETS, "default": "float"}))
    words = "-m hetq check model.pt2 --plan plan.json --report report.json --operators"
    command, env = [sys.executable, *words.split(), LIBRARY], {**os.environ, "HETQ_WORKERS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert "own::softmax.out" in report["needs"]["operators"]
