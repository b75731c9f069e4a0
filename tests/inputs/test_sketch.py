"""The graph that is drawn before torch is imported is the one that the project then has."""

import copy
import subprocess
import sys
import zipfile

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torchvision
from test_pt2_reader import CASES, Function, X
from torch import nn
from torch._export.serde import schema, serialize
from torch.export import Dim

import hetq
from hetq.errors import InputError
from hetq.graph.bodies import unfold_bodies
from hetq.inputs import limits
from hetq.inputs.sketch import sketch_model
from hetq.ir import ops
from hetq.upstream import pt2_constants, pt2_lookup, pt2_trust, pt2_walk


class Quantized(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randint(-127, 127, (3, 4), dtype=torch.int8))
        self.register_buffer("scales", torch.rand(7)[1::2] + 0.1)
        self.register_buffer("zeros", torch.tensor([1, 0, -1]))

    def forward(self, x):
        qdq = torch.ops.quantized_decomposed
        fixed = 0.1, 3, 0, 255, torch.uint8
        x = qdq.dequantize_per_tensor(qdq.quantize_per_tensor(x, *fixed), *fixed)
        limits = -127, 127, torch.int8
        weight = qdq.dequantize_per_channel(self.weight, self.scales, self.zeros, 0, *limits)
        y = nn.functional.linear(x, weight)
        scale, zero = qdq.choose_qparams.tensor(y, -127, 127, 1e-5, torch.int8)
        return qdq.quantize_per_tensor.tensor(y, scale, zero, *limits)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        def step(count, y):
            return count + 1, torch.cond(y.sum() > 0, self.linear, lambda z: z.cos(), (y,))

        return torch.while_loop(lambda count, _: count < 3, step, (torch.tensor(0), x))


def writes_to_its_input(x):
    return x.mul_(2).to("cpu", torch.float16).clone(memory_format=torch.preserve_format)


IMAGE = torch.randn(2, 3, 32, 32)
STRIDED = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ConvTranspose2d(4, 2, 2, 2), nn.Flatten())
ATTENTION = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
MODELS = CASES | {
    "quantized": (Quantized(), (X,), {}, None),
    "nested": (Nested(), (X,), {}, None),
    "writes": (Function(writes_to_its_input), (X.clone(),), {}, None),
    "strided": (STRIDED, (IMAGE,), {}, (dict.fromkeys((0, 2, 3), Dim.DYNAMIC),)),
    "attention": (ATTENTION, (X.view(2, 3, 4),), {}, ({1: Dim("length", max=64)},)),
    "resnet": (torchvision.models.resnet18(), (IMAGE,), {}, None),
}
DECOMPOSED = ("stateful", "writes", "attention", "nested")


def assert_same(source):
    sketch = sketch_model(str(source))
    with hetq.open(source) as project:
        assert sketch.name == project.name
        assert list(sketch.graph.nodes) == list(project.graph.nodes)
        assert unfold_bodies(sketch.graph).nodes == unfold_bodies(project.graph).nodes


@pytest.mark.parametrize(
    ("case", "decomposed"), [*((c, False) for c in MODELS), *((c, True) for c in DECOMPOSED)]
)
def test_equals_the_projects_graph(case, decomposed, tmp_path):
    module, args, kwargs, shapes = MODELS[case]
    program = torch.export.export(copy.deepcopy(module).eval(), args, kwargs, dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions() if decomposed else program, tmp_path / "m.pt2")
    assert_same(tmp_path / "m.pt2")


def test_demo():
    assert_same("demo:digits")


@pytest.mark.parametrize("source", ["model.py:make", "torchvision:resnet18"])
def test_code_is_not_sketched(source):
    assert sketch_model(source) is None


def test_the_app_and_a_sketch_do_without_torch(small_pt2):
    script = (
        "import sys, hetq.cli, hetq.ui.server.application;"
        "from hetq.inputs.sketch import sketch_model;"
        "slow = lambda: sorted({'torch', 'sympy', 'networkx', 'streamlit'} & sys.modules.keys());"
        "sketch_model('demo:digits'); print(slow()); sketch_model(sys.argv[1]); print(slow())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, small_pt2], text=True)
    assert printed.split() == ["[]", "['sympy']"]


def test_stand_ins_match_torch():
    for ours, theirs in [
        (pt2_constants.DTYPES, serialize._SERIALIZE_TO_TORCH_DTYPE),
        (pt2_constants.LAYOUTS, serialize._SERIALIZE_TO_TORCH_LAYOUT),
        (pt2_constants.MEMORY_FORMATS, serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT),
    ]:
        assert {k: str(v) for k, v in ours.items()} == {k: str(v) for k, v in theirs.items()}
    for dtype in pt2_constants.DTYPES.values():
        assert dtype.itemsize == getattr(torch, dtype.name).itemsize
    assert pt2_walk.POSITIONAL == schema.ArgumentKind.POSITIONAL
    assert schema.SCHEMA_VERSION[0] == pt2_walk.READABLE_SCHEMA


@pytest.mark.parametrize("saved", pt2_trust._FUNCTIONS)
def test_functions_have_torchs_names(saved):
    function = pt2_lookup.find_operator(saved)
    assert f"{function.__module__}.{function.__name__}" == saved
    assert ops.name_of(function) == pt2_trust.operator_name(saved)


def too_many_ops(members):
    members.graph["nodes"] = [{"target": ""}] * (limits.MAX_OPS + 1)


def too_many_results(members):
    members.graph["nodes"].append(
        members.graph["nodes"][0] | {"outputs": [{"as_int": 0}] * limits.MAX_OPS, "name": "many"}
    )


def too_many_lists(members):
    members["models/model.json"] = b"[" + b"[]," * limits.MAX_GRAPH_CONTAINERS


def shape(text):
    return lambda m: m.graph["tensor_values"]["x"]["sizes"][0]["as_expr"].update(expr_str=text)


@pytest.mark.parametrize(
    ("spoil", "refusal"),
    [
        (too_many_ops, "the limit is 100,000"),
        (too_many_results, "the limit is 100,000"),
        (too_many_lists, "8,000,000 JSON objects"),
        (shape("Pow(Integer(9), Pow(Integer(9), Integer(60)))"), "too large"),
        (shape("eval('1')"), "not plain arithmetic"),
        (lambda m: m.graph["tensor_values"]["x"].update(sizes=[{"as_int": 2**40}] * 99), "large"),
        (lambda m: m.graph["nodes"][0].update(target="torch.os.mkdir"), "not one of torch's"),
        (lambda m: m.replace("x", "x=1"), "paste into Python source"),
        (lambda m: m.weights["linear.bias"].update(use_pickle=True), "pickled object"),
    ],
)
def test_limits_hold(members, spoil, refusal):
    spoil(members)
    with pytest.raises(InputError, match=refusal):
        sketch_model(str(members.save()))


def test_archive_that_unpacks_to_far_more_than_its_size(members):
    with zipfile.ZipFile(members.save(), "a") as archive:
        archive.writestr("edited/data/weights/weight_9", b"")
        archive.getinfo("edited/data/weights/weight_9").file_size = 2**31
    with pytest.raises(InputError, match="Unpacked"):
        sketch_model(str(members.path))
