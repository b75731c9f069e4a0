"""hetq's reader gives back the program that torch saved. These fail when torch's format moves."""

import copy
import io
import shutil
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch._export.serde import schema
from torch.export import Dim
from torch.utils import _pytree as pytree

from hetq.errors import InputError
from hetq.inputs.data.load import load_data
from hetq.inputs.models.load import load_model


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Conv2d(2, 2, 1))
        self.layers[2].weight = self.layers[0].weight
        self.register_buffer("calls", torch.zeros(1))
        self.register_buffer("shift", torch.randn(2, 6)[1, ::2], persistent=False)
        self.register_buffer("nothing", torch.zeros(0))

    def forward(self, x):
        self.calls.add_(1)
        return self.layers[1:](self.layers[0](x)) * self.calls + self.shift + self.nothing.sum()


class Mixed(nn.Module):
    def forward(self, pair, times, mode, absent, *, extra):
        total = (pair["b"] + pair["a"][0]) * times + extra
        return {"total": total, "rest": [total.to(torch.int64), None, 3], "mode": len(mode)}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


def arguments(x):
    rows = torch.arange(2, device=x.device)
    y = x[:, rows].masked_fill(x[:, :2] > 0, -torch.inf).contiguous().clamp(min=-1.5)
    return nn.functional.gelu(y, approximate="tanh"), torch.cat(x.split(2, 1)[::-1]), x.max(1)[1]


def data_dependent(x):
    found = x.flatten().gt(0).nonzero()
    count = x.gt(0).sum().item()
    torch._check(count >= 0)
    return found * 2, torch.ones(count)


def without_grad(x):
    with torch.no_grad():
        return x.sin() + 1


def branch(x):
    return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos() * 2, (x,))


def sizes(x):
    return x.reshape(x.shape[0] * 2, -1)[: x.shape[0] // 2 + 1] / x.shape[0]


X = torch.randn(6, 4)
MIXED = ({"b": X, "a": [X + 1]}, 2, "fast", None), {"extra": X + 2}
CASES = {
    "arguments": (Function(arguments), (X,), {}, None),
    "stateful": (Stateful(), (torch.randn(1, 2, 3, 3),), {}, None),
    "mixed": (Mixed(), *MIXED, None),
    "recurrent": (Recurrent(), (X[None],), {}, None),
    "data_dependent": (Function(data_dependent), (X,), {}, None),
    "without_grad": (Function(without_grad), (X,), {}, None),
    "branch": (Function(branch), (X,), {}, None),
    "dynamic": (Function(sizes), (X,), {}, ({0: Dim.DYNAMIC},)),
    "derived": (Function(torch.sin), (X,), {}, ({0: 2 * Dim("half", max=9)},)),
}


def reopened(program, tmp_path):
    torch.export.save(program, tmp_path / "model.pt2")
    return load_model(tmp_path / "model.pt2")


def outline(program):
    def value(x):
        return (x.dtype, str(x.shape), str(x.stride())) if isinstance(x, torch.Tensor) else str(x)

    return [
        (
            (node.op, str(node.target), str(node.args), str(dict(node.kwargs))),
            [value(leaf) for leaf in pytree.tree_leaves(node.meta.get("val"))],
            node.meta.get("nn_module_stack"),
            node.meta.get("stack_trace"),
            str(node.meta.get("unbacked_bindings")),
        )
        for module in program.graph_module.modules()
        for node in module.graph.nodes
    ]


@pytest.mark.parametrize(
    ("case", "decomposed"), [*((case, False) for case in CASES), ("stateful", True)]
)
def test_matches_torchs_own_loader(case, decomposed, tmp_path):
    module, args, kwargs, shapes = CASES[case]
    program = torch.export.export(copy.deepcopy(module).eval(), args, kwargs, dynamic_shapes=shapes)
    if decomposed:
        program = program.run_decompositions()
    model = reopened(program, tmp_path)
    ours, stock = model.program, torch.export.load(tmp_path / "model.pt2")

    ours.validate()
    assert vars(ours).keys() == vars(stock).keys()
    assert outline(ours) == outline(stock)
    assert ours.graph_signature == stock.graph_signature
    assert ours.call_spec == stock.call_spec
    assert ours.range_constraints == stock.range_constraints
    assert ours.dialect == stock.dialect
    torch.testing.assert_close(ours.state_dict, stock.state_dict, rtol=0, atol=0)
    torch.testing.assert_close(ours.constants, stock.constants, rtol=0, atol=0)
    assert len(model.example) == len(pytree.tree_leaves((args, kwargs)))
    results = (pytree.tree_leaves(p.module()(*args, **kwargs)) for p in (ours, stock))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["dynamic", "data_dependent", "derived"])
def test_symbolic_programs_can_be_traced_again(case, tmp_path):
    module, args, _, shapes = CASES[case]
    program = reopened(torch.export.export(module, args, dynamic_shapes=shapes), tmp_path).program
    x = torch.randn(8 if shapes else 6, 4)
    torch.testing.assert_close(program.run_decompositions({}).module()(x), module(x))


def test_knows_every_field_of_the_schema():
    assert schema.SCHEMA_VERSION == (8, 20), "compare hetq/upstream/pt2/ with the new schema"


def test_graph_can_be_edited_and_saved_again(small_pt2):
    program = load_model(small_pt2).program
    relu = program.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)[0]
    with program.graph.inserting_after(relu):
        added = program.graph.node_copy(relu)
    assert added.name == "relu_1"
    program.graph.erase_node(added)
    assert len(program.graph.nodes) == len(list(program.graph.nodes))
    torch.export.save(program, buffer := io.BytesIO())
    assert outline(torch.export.load(buffer)) == outline(program)


def test_tied_weights_stay_tied(tmp_path):
    module, args, _, _ = CASES["stateful"]
    state = reopened(torch.export.export(module.eval(), args), tmp_path).program.state_dict
    assert state["layers.0.weight"].data_ptr() == state["layers.2.weight"].data_ptr()


@dataclass
class Output:
    logits: torch.Tensor
    unused: torch.Tensor | None = None


class Point(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor


torch.export.register_dataclass(Output, serialized_type_name="elsewhere.Output")
pytree._register_namedtuple(Point, serialized_type_name="elsewhere.Point")


def test_classes_become_dicts(tmp_path):
    program = torch.export.export(Function(lambda x: (Output(x + 1), Point(-x, x * 2))), (X,))
    result = reopened(program, tmp_path).program.module()(X)
    torch.testing.assert_close(result, ({"logits": X + 1}, {"x": -X, "y": X * 2}))


def test_saving_over_an_open_file_changes_nothing(small_pt2, tmp_path):
    path = shutil.copy(small_pt2, tmp_path)
    state = load_model(path).program.state_dict
    with open(path, "wb"):  # noqa: PTH123
        torch.testing.assert_close(state, load_model(small_pt2).program.state_dict)


def test_compressed_archive(members, small_pt2):
    state = load_model(members.save(zipfile.ZIP_DEFLATED)).program.state_dict
    torch.testing.assert_close(state, load_model(small_pt2).program.state_dict)


def test_program_from_a_gpu_opens_on_the_cpu(members):
    members.replace("cpu", "cuda")
    assert load_model(members.save()).program.module()(X)["scores"].device.type == "cpu"


def test_without_example_inputs(members):
    members["data/sample_inputs/model.pt"] = b""
    assert load_model(members.save()).example is None


def test_weights_without_values_are_refused(members):
    members[f"data/weights/{members.weights['linear.bias']['path_name']}"] = b""
    with pytest.raises(InputError, match=r"no values for linear\.bias"):
        load_model(members.save())


def test_another_format_version(members):
    members.program.update(schema_version={"major": 9, "minor": 0}, torch_version="3.1.0")
    with pytest.raises(InputError, match=r"format of torch 3\.1\.0"):
        load_model(members.save())


def test_weight_that_the_graph_does_not_expect(members):
    members.weights["linear.bias"]["tensor_meta"]["sizes"] = [{"as_int": 2}]
    with pytest.raises(InputError, match=r"damaged.*linear\.bias"):
        load_model(members.save())


def test_quantized_program_opens_in_a_process_that_lacks_its_ops(tmp_path):
    import torch.ao.quantization.fx._decomposed

    def quantize(x):
        return torch.ops.quantized_decomposed.quantize_per_tensor(x, 0.1, 0, -128, 127, torch.int8)

    torch.export.save(torch.export.export(Function(quantize), (X,)), tmp_path / "quantized.pt2")
    script = (
        "import sys; from hetq.inputs.models.load import load_model;"
        "model = load_model(sys.argv[1]);"
        "print(model.program.module()(*model.example).dtype,"
        "{'executorch', 'torchao'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, tmp_path / "quantized.pt2"]
    assert subprocess.check_output(command, text=True).strip() == "torch.int8 set()"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_opens_with_advice(tmp_path, dtype):
    module = nn.Linear(4, 2).to(dtype)
    model = reopened(torch.export.export(module, (X.to(dtype),)), tmp_path)
    (sample,) = load_data([(X,)], model).samples
    torch.testing.assert_close(model.program.module()(*sample), module(X.to(dtype)))
    assert "module.float()" in model.notes[0]
