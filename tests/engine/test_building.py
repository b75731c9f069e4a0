"""From a plan to a `.pte` that runs."""

import copy
import subprocess
import sys

import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from support import (
    Net,
    cnn,
    kinds,
    on_runtime,
    plan,
    samples,
    sqnr,
    stock_pte,
    stock_quantized,
    transformer,
)
from torch import nn

import hetq
from hetq.backends import registry
from hetq.plan import Target
from hetq.resources import resource


def instructions(pte):
    [method] = deserialize_pte_binary(pte).program.execution_plan
    return [delegate.id for delegate in method.delegates], {op.name for op in method.operators}


def test_three_backends_share_one_method():
    module, example = cnn()
    with hetq.open((module, example), samples(example), plan(u85=["a"], tosa16=["b"])) as project:
        result = project.verify()
    assert instructions(result.pte)[0] == [
        "XnnpackBackend",
        "EthosUBackend",
        "TOSABackend",
        "XnnpackBackend",
    ]
    assert [boundary.kind for boundary in result.boundaries] == [
        "direct",
        "requantize",
        "requantize",
    ]
    assert result.accuracy.sqnr_db > 30
    assert result.accuracy.measured_on == "reference"
    assert all(node.actual == node.requested for node in result.nodes.values())
    assert result.nodes["relu__3"].qparams.dtype == "int16"


RUN_ALONE = """
import sys, torch
from executorch.runtime import Runtime
data, wanted = torch.load(sys.argv[2])
program = Runtime.get().load_program(sys.argv[1])
got = torch.cat([program.load_method("forward").execute(sample)[0] for sample in data])
assert "hetq" not in sys.modules
print("SQNR", float(10 * torch.log10(wanted.square().sum() / (wanted - got).square().sum())))
"""


def test_the_reported_sqnr_is_what_a_process_without_hetq_measures(tmp_path):
    module, example = cnn()
    data = samples(example)
    with hetq.open((module, example), data, plan(float=["b"], dynamic=["head"])) as project:
        result = project.build(tmp_path / "model.pte")
    torch.save((data, torch.cat([module(*s) for s in data]).detach()), tmp_path / "data.pt")
    command = [sys.executable, "-c", RUN_ALONE, tmp_path / "model.pte", tmp_path / "data.pt"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert result.accuracy.measured_on == "runtime"
    assert float(printed.split("SQNR")[1]) == pytest.approx(result.accuracy.sqnr_db, abs=0.01)


@pytest.mark.parametrize(("make", "target"), [(cnn, "cpu"), (transformer, "cpu"), (cnn, "u85")])
def test_a_one_target_plan_is_the_stock_flow(make, target):
    module, example = make()
    data = samples(example, 16)
    backend = registry.adapter(Target(**plan()["targets"][target])).create()
    simulated = stock_quantized(module, example, data, backend.quantizer())
    theirs = stock_pte(simulated, example, backend.partitioner())
    with hetq.open((module, example), data, plan(target) | {"rewrites": False}) as project:
        result = project.verify()
    run = on_runtime(theirs) if target == "cpu" else lambda *sample: [simulated(*sample)]
    wanted, got = (
        torch.cat(rows) for rows in zip(*((module(*s), run(*s)[0]) for s in data), strict=True)
    )
    assert instructions(result.pte) == instructions(theirs)
    assert result.accuracy.sqnr_db == pytest.approx(sqnr(wanted, got), abs=1)
    assert len(result.pte) == pytest.approx(len(theirs), rel=0.02)


@pytest.mark.parametrize("target", ["u55", "u65", "u85_16", "tosa", "dynamic", "plain"])
def test_each_target_runs_a_block(target):
    module, example = cnn()
    with hetq.open(
        (module, example), samples(example), plan("float", **{target: ["b"]})
    ) as project:
        result = project.verify()
    assert {node.actual for node in result.nodes.values() if node.module.startswith("b")} == {
        target
    }
    assert result.ok
    assert result.accuracy.sqnr_db > 30


@pytest.mark.parametrize("target", ["float", "tosa", "tosa16"])
def test_a_cut_through_conv_and_batch_norm_works_and_is_pointed_out(target):
    module, example = cnn()
    with hetq.open((module, example), samples(example), plan(**{target: ["a.bn1"]})) as project:
        result = project.verify()
        finding = next(
            f for f in result.findings if f.kind == "fused-cut" and "conv2d_1" in f.nodes
        )
        assert result.accuracy.sqnr_db > 30
        assert result.nodes["batch_norm"].actual == target
        project.edit(finding.fixes[0].plan)
        assert "fused-cut" not in kinds(project.lower())


def test_a_rejected_op_moves_to_the_default_and_is_quantized_for_it():
    wide = Net(
        lambda m, x: m.c(m.b(m.a(x))),
        a=nn.Conv2d(2, 4, 1),
        b=nn.Conv2d(4, 4, 65),
        c=nn.Conv2d(4, 2, 1),
    )
    with hetq.open((wide, (torch.randn(1, 2, 66, 66),)), plan=plan(u55=["a", "b", "c"])) as project:
        predicted, result = project.predict(), project.verify()
    moved = result.nodes["conv2d_1"]
    assert (moved.requested, moved.actual, moved.qparams.dtype) == ("u55", "cpu", "int8")
    assert "kernel" in moved.reason.lower()
    assert [delegate.target for delegate in result.delegates] == ["u55", "cpu", "u55"]
    assert (predicted.state, predicted.nodes["conv2d_1"].actual) == ("predicted", "cpu")
    assert result.ok


class Signature(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.a, self.b = nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("total", torch.full((8,), 0.5))

    def forward(self, ids, *, shift):
        hidden = self.a(self.embed(ids) + shift)
        self.total.mul_(0.5).add_(hidden.mean((0, 1)))
        scores = self.b(hidden + self.total).reshape(ids.shape[0] * ids.shape[1], -1)
        return {"scores": scores, "rest": (ids + 1, hidden)}


@pytest.mark.parametrize("other", ["float", "cpu2"])
def test_keywords_integers_nesting_dynamic_shapes_and_state_survive(other):
    module = Signature().eval()
    batch, length = torch.export.Dim("batch", max=6), torch.export.Dim("length", max=9)

    def sample(rows, columns):
        return torch.randint(9, (rows, columns)), torch.randn(rows, columns, 8)

    ids, shift = sample(2, 3)
    shapes = {"ids": {0: batch, 1: length}, "shift": {0: batch, 1: length}}
    program = torch.export.export(module, (ids,), {"shift": shift}, dynamic_shapes=shapes)
    before = copy.deepcopy(program.state_dict), str(program.graph)
    data = [sample(rows, 5) for rows in (2, 3, 6, 4) * 8]
    with hetq.open(program, data, plan(**{other: ["b"]})) as project:
        result = project.verify()
    torch.testing.assert_close(program.state_dict, before[0], rtol=0, atol=0)
    assert str(program.graph) == before[1]
    assert result.ok, result.findings[0]
    run = on_runtime(result.pte)
    for ids, shift in (sample(5, 2), sample(1, 9), sample(3, 4)):
        scores, next_ids, hidden = run(ids, shift)
        wanted = module(ids, shift=shift)
        assert torch.equal(next_ids, ids + 1)
        assert min(sqnr(wanted["scores"], scores), sqnr(wanted["rest"][1], hidden)) > 25


def test_control_flow_takes_both_branches():
    def forward(m, x):
        return m.b(torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.a(x),)))

    module, x = Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), torch.rand(2, 4)
    with hetq.open((module, (x,)), [(x,), (-x,)], plan(float=["a"])) as project:
        run = on_runtime(project.verify().pte)
    assert min(sqnr(module(value), run(value)[0]) for value in (x, -x)) > 30


def test_a_channels_last_input_keeps_its_layout():
    module, (x,) = cnn()
    x = x.to(memory_format=torch.channels_last)
    with hetq.open(
        (module.to(memory_format=torch.channels_last), (x,)), "example", plan(float=["b"])
    ) as project:
        assert sqnr(module(x), on_runtime(project.verify().pte)(x)[0]) > 30


def test_without_data_it_says_so():
    with hetq.open(cnn(), plan=plan()) as project:
        assert "example inputs" in kinds(project.lower())["no-data"].message
        project.set_data(samples(cnn()[1]))
        assert "no-data" not in kinds(project.lower())


def test_the_demo_classifies_held_out_digits_on_three_targets():
    with hetq.open(
        "demo:digits", plan=resource("assets/demo/digits/variants/three-way.json")
    ) as project:
        result = project.verify()
        errors, views = project.node_errors(), [project.view("quantized"), project.view("edge")]
        exact, rounded = project.compare("relu")
    assert {delegate.target for delegate in result.delegates} == {"npu_a", "npu_b", "cpu"}
    assert result.accuracy.held_out
    assert result.accuracy.top1 > 0.95
    assert errors["relu_2"].added_db > errors["relu_2"].so_far_db > 20
    assert sum(exact.counts) == sum(rounded.counts)
    assert exact.counts != rounded.counts
    for view in views:
        assert {node.origin for node in view.ops} <= set(result.nodes)
    assert {node.delegate for node in views[1].ops} >= set(range(len(result.delegates)))
