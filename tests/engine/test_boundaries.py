"""Integer hand-offs, Arm's rescales and control flow."""

import numpy as np
import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from support import Net, cnn, kinds, on_runtime, plan, samples, sqnr
from torch import nn
from tosa.Op import Op
from tosa.TosaGraph import TosaGraph

import hetq


def verified(model, the_plan, data=None):
    with hetq.open(model, data or samples(model[1]), the_plan) as project:
        result = project.verify()
        assert result.ok, result.findings[0]
        assert "backend-raised" not in kinds(result), kinds(result)["backend-raised"].detail
        return result, project.view("edge")


def outside(edge):
    return [node.op for node in edge.ops if node.delegate is None]


def crossing(edge):
    """The types of the tensors that pass from one delegate to another."""
    pairs = ((edge.nodes[name], node) for node in edge.ops for name in node.inputs)
    return [a.outputs[0].dtype for a, b in pairs if a.kind != "input" and a.delegate != b.delegate]


def test_int8_passes_through_an_npu_untouched_and_loses_nothing():
    model = cnn()
    data = samples(model[1])
    result, edge = verified(model, plan(u85=["b"]), data)
    floats, float_edge = verified(model, {**plan(u85=["b"]), "handoff": "float"}, data)
    assert (outside(edge), set(crossing(edge))) == ([], {"int8"})
    assert [(b.kind, b.nbytes, b.converted_by) for b in result.boundaries] == [
        ("direct", 512, ())
    ] * 2
    assert [(b.kind, b.nbytes) for b in floats.boundaries] == [("float", 2048)] * 2
    assert floats.boundaries[0].converted_by == ("cpu", "portable")
    assert "float32" in crossing(float_edge)
    assert result.accuracy.sqnr_db == pytest.approx(floats.accuracy.sqnr_db, abs=0.5)


def test_int8_to_16_bits_is_one_rescale_in_the_delegate():
    result, edge = verified(cnn(), plan("tosa16", cpu=["stem", "a"]))
    [boundary] = result.boundaries
    assert (boundary.kind, boundary.converted_by) == ("requantize", ("tosa16",))
    assert (boundary.clipped < 0.01, boundary.added_db > 30) == (True, True)
    [rescale] = [r for r in result.delegates[1].rescales if r.input_dtype == "int8"]
    given, taken = boundary.source_qparams, boundary.destination_qparams
    assert (rescale.kind, rescale.output_dtype) == ("requantize", "int16")
    assert rescale.scales[0] == pytest.approx(given.scales[0] / taken.scales[0])
    assert len(outside(edge)) == 1  # the model's own output


@pytest.mark.parametrize(
    ("mode", "kind"), [("auto", "direct"), ("requantize", "requantize"), ("float", "float")]
)
@pytest.mark.parametrize("consumer", ["cpu2", "tosa"])
def test_a_consumer_adopts_its_producers_grid_unless_told_not_to(consumer, mode, kind):
    # The pool keeps its input's grid, which reaches further below zero than its own values.
    model = (
        Net(
            lambda m, x: m.b(m.pool(m.a(x))),
            a=nn.Conv2d(3, 4, 1),
            pool=nn.MaxPool2d(4),
            b=nn.Conv2d(4, 4, 1),
        ),
        (torch.randn(1, 3, 8, 8),),
    )
    result, _ = verified(model, {**plan(**{consumer: ["b"]}), "boundaries": {"max_pool2d": mode}})
    [boundary] = result.boundaries
    assert boundary.kind == kind
    assert (boundary.source_qparams == boundary.destination_qparams) == (mode == "auto")
    assert result.accuracy.sqnr_db > 30


def test_one_tensor_fans_out_as_integers_and_as_floats_with_a_dynamic_batch():
    def forward(m, x):
        shared = m.a(x)
        return m.b(shared), m.c(shared), shared

    module = Net(forward, **{name: nn.Conv2d(3, 3, 3, padding=1) for name in "abc"})
    x = torch.randn(4, 3, 6, 6)
    program = torch.export.export(
        module, (x,), dynamic_shapes=(({0: torch.export.Dim("n", max=4)},),)
    )
    result, edge = verified(program, plan(cpu2=["b"], float=["c"]), [(x,)])
    assert {b.destination: b.kind for b in result.boundaries} == {
        "cpu2": "direct",
        "float": "float",
    }
    assert outside(edge) == []
    assert min(map(sqnr, module(x[:2]), on_runtime(result.pte)(x[:2]))) > 30


def test_the_program_itself_can_take_and_return_integers():
    module, (x,) = cnn()
    result, _ = verified((module, (x,)), {**plan(), "quantized_io": True}, [(x,)])
    given, taken = result.to_dict()["quantized_io"].values()
    integers = (x / given["scales"][0] + given["zero_points"][0]).round().clamp(-128, 127)
    [output] = on_runtime(result.pte)(integers.to(torch.int8))
    assert output.dtype == torch.int8
    real = (output.float() - taken["zero_points"][0]) * taken["scales"][0]
    assert sqnr(module(x), real) == pytest.approx(result.accuracy.sqnr_db, abs=0.1)


def in_flatbuffers(pte):
    """The multipliers, shifts and zero points of each RESCALE in a `.pte` of TOSA delegates."""
    found = []
    for delegate in deserialize_pte_binary(pte).program.backend_delegate_data:
        graph = TosaGraph.GetRootAs(delegate.data)
        for block in (graph.Regions(r).Blocks(0) for r in range(graph.RegionsLength())):
            tensors = {
                block.Tensors(n).Name(): block.Tensors(n) for n in range(block.TensorsLength())
            }
            for op in (block.Operators(n) for n in range(block.OperatorsLength())):
                if op.Op() == Op.RESCALE:
                    multipliers, shifts = (tensors[op.Inputs(n)] for n in (1, 2))
                    count = shifts.Shape(0)
                    width = (
                        np.int32
                        if multipliers.DataLength() >= 4 * count and multipliers.Type() == 5
                        else np.int16
                    )
                    found.append(
                        (
                            tuple(multipliers.DataAsNumpy().view(width)[:count].tolist()),
                            tuple(shifts.DataAsNumpy().view(np.int8)[:count].tolist()),
                        )
                    )
    return sorted(found)


def shown(result):
    return sorted((r.multipliers, r.shifts) for d in result.delegates for r in d.rescales)


FAMILIES = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "gt": torch.gt,
    "abs_1": lambda a, b: a.abs(),
    "sum_1": lambda a, b: a.sum(1),
}


@pytest.mark.parametrize(("target", "bits"), [("tosa", 20), ("tosa16", 12)])
def test_rescales_match_the_flatbuffer_and_the_arithmetic(target, bits):
    module = Net(
        lambda m, *pairs: [op(*pairs[2 * n : 2 * n + 2]) for n, op in enumerate(FAMILIES.values())]
    )
    inputs = tuple(torch.randn(4, 16) * (3 + n) for n in range(2 * len(FAMILIES)))
    result, _ = verified((module, inputs), plan(target), [inputs])
    assert shown(result) == in_flatbuffers(result.pte)
    for name in FAMILIES:
        node = result.nodes[name]
        own = [r for r in result.delegates[node.delegate].rescales if r.node == name]
        scales = [grid.scales[0] for grid in node.input_qparams.values()]
        common = {"add": 2 * max(scales) / 2**bits, "sub": 2 * max(scales) / 2**bits}.get(
            name, min(scales)
        )
        widened = [1.0] * len(scales) if name in ("mul", "sum_1") else [s / common for s in scales]
        narrowed = (
            []
            if name == "gt"
            else [(np.prod(scales) if name == "mul" else common) / node.qparams.scales[0]]
        )
        assert [r.scales[0] for r in own if r.kind == "widen"] == pytest.approx(widened), name
        assert [r.scales[0] for r in own if r.kind == "narrow"] == pytest.approx(narrowed), name
        assert all(r.multipliers[0] / 2 ** r.shifts[0] == pytest.approx(r.scales[0]) for r in own)


def test_a_sum_of_very_different_scales_is_pointed_out():
    inputs = torch.randn(4, 16) * 100, torch.randn(4, 16)
    result, _ = verified((Net(lambda m, a, b: a + b), inputs), plan("u85"), [inputs])
    assert kinds(result)["lossy-rescale"].nodes == ("add",)


def branching():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda v: v * v + v, lambda v: v.sigmoid() - v, (m.a(x),))

    x = torch.rand(2, 8)
    return (Net(forward, a=nn.Linear(8, 8)), (x,)), [(x,), (-x,)]


def looping():
    def forward(m, x):
        return torch.while_loop(lambda v: v.sum() < 100, lambda v: (v + v,), (x,))

    x = torch.rand(2, 8) + 1
    return (Net(forward), (x,)), [(x,)]


@pytest.mark.parametrize(("make", "op"), [(branching, "cond"), (looping, "while_loop")])
def test_control_flow_is_quantized_on_tosa_and_shows_its_rescales(make, op):
    model, data = make()
    with hetq.open(model, data, plan("tosa")) as project:
        result = project.verify()
        assert len(project.graph.nodes[op].bodies) == 2
    assert (result.ok, result.nodes[op].actual) == (True, "tosa"), result.findings
    assert (result.accuracy.samples, result.accuracy.sqnr_db > 25) == (len(data), True)
    assert shown(result) == in_flatbuffers(result.pte)
    assert {"body-input", "body-output"} <= {
        r.kind for d in result.delegates for r in d.rescales if r.node == op
    }


def test_a_branch_that_calibration_never_takes_is_not_quantized():
    model, data = branching()
    with hetq.open(model, data[:1], plan("tosa")) as project:
        assert "only one of its branches" in project.lower().nodes["cond"].reason


def test_a_loop_that_cannot_be_emitted_is_named():
    with hetq.open(*looping(), plan()) as project:
        worst = project.verify().findings[0]
    assert (worst.kind, worst.nodes) == ("no-kernel", ("while_loop",))


def test_a_predicted_boundary_has_the_quantized_sides_that_it_will_have():
    layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))).eval()
    with hetq.open((layers, (torch.randn(2, 4),)), "example", plan()) as project:
        project.lower()
        project.place("float", modules=["1"])
        for result in (project.predict(wait=False), project.link()):
            assert [each.quantized for each in result.boundaries] == [(True, False), (False, True)]
            assert result.boundaries[1].source_qparams is None
