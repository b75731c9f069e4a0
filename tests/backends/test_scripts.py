"""The exported script builds what hetq does, for each kind of program, without hetq."""

import json

import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime
from support import Net, plan, samples, sqnr, transformer
from test_contract import adapter_file  # noqa: F401
from test_exports import WITHOUT_HETQ, run_script
from test_plug_ins import EXAMPLES
from torch import nn
from torch.export import Dim

import hetq
from hetq.backends import registry

pytestmark = pytest.mark.extras
# An outside adapter's options are pydantic's, and some SDKs need it too.
WITH_PYDANTIC = WITHOUT_HETQ.replace('"pydantic", ', "")


def outline(pte):
    """The delegates, the operator of each instruction, and the types of the ends."""
    method = deserialize_pte_binary(pte).program.execution_plan[0]
    calls = [each.instr_args for each in method.chains[0].instructions]
    ends = [method.values[index].val for index in (*method.inputs, *method.outputs)]
    return (
        [delegate.id for delegate in method.delegates],
        [method.operators[c.op_index].name if hasattr(c, "op_index") else type(c) for c in calls],
        [(end.scalar_type, end.sizes, end.dim_order) for end in ends],
    )


def both(model, chosen, folder, hidden=WITHOUT_HETQ):
    with hetq.open(model, samples(model[1]), chosen) as project:
        result = project.verify()
        assert result.ok, result.findings
        made = run_script(project, folder, hidden)
    assert outline(made) == outline(result.pte)
    return result.pte, made


def same_outputs(ptes, calls):
    """The last call's outputs, once all have matched."""
    programs = [Runtime.get().load_program(pte) for pte in ptes]
    methods = [program.load_method("forward") for program in programs]
    for call in calls:
        wanted, got = (method.execute(call) for method in methods)
        assert all(torch.equal(*pair) for pair in zip(wanted, got, strict=True))
    return [tensor.clone() for tensor in got]


def linears(function, **more):
    return Net(function, a=nn.Linear(8, 8), b=nn.Linear(8, 8), c=nn.Linear(8, 8), **more)


def test_integer_hand_offs_and_ends(tmp_path):
    net = linears(lambda m, x: (m.c(y := m.b(m.a(x))), y))
    chosen = plan(cpu2=["b"]) | {"quantized_io": True}
    ptes = both((net, (torch.randn(2, 8),)), chosen, tmp_path)
    outputs = same_outputs(ptes, [(torch.randint(-128, 127, (2, 8), dtype=torch.int8),)])
    assert [output.dtype for output in outputs] == [torch.int8] * 2


def test_integer_ends_on_an_npu_with_a_rescale_between(tmp_path):
    net = linears(lambda m, x: m.c(m.b(m.a(x))))
    chosen = plan("u85", u55=["b"]) | {"quantized_io": True}
    built, made = both((net, (torch.randn(2, 8),)), chosen, tmp_path)
    assert made == built


def test_state_and_nested_outputs_with_dynamic_quantization(tmp_path):
    def forward(m, x):
        m.total.copy_(m.total * 0.5 + m.a(x))
        return {"sum": m.c(m.b(m.total)), "echo": x}

    net, example = linears(forward, total=torch.ones(2, 8)), (torch.randn(2, 8),)
    same_outputs(both((net, example), plan("float", dynamic=["b"]), tmp_path), samples(example))


def test_dynamic_shapes_with_a_derived_size_at_a_cut(tmp_path):
    net = linears(lambda m, x: m.c(m.b(torch.cat([m.a(x), x]))).reshape(x.shape[0], -1))
    model = net, (torch.randn(3, 8),), (({0: Dim("n", min=2, max=9)},),)
    calls = [(torch.randn(rows, 8),) for rows in (2, 9)]
    [last] = same_outputs(both(model, plan("float", cpu=["b"]), tmp_path), calls)
    assert sqnr(net(*calls[-1]), last) > 15


def test_a_size_that_depends_on_the_data(tmp_path):
    net = linears(lambda m, x: m.b(m.a(x)[x[:, 0] > 0]))
    example = (torch.randn(12, 8),)
    same_outputs(both((net, example), plan("plain", cpu=["a"]), tmp_path), samples(example))


@pytest.mark.parametrize("target", ["float", "tosa"])
def test_control_flow(target, tmp_path):
    def forward(m, x):
        return m.c(torch.cond(x.sum() > 0, lambda y: m.b(y), lambda y: y.sigmoid(), (m.a(x),)))

    example = (torch.randn(2, 8),)
    ptes = both((linears(forward), example), plan(target, cpu=["a"]), tmp_path)
    if target == "float":
        same_outputs(ptes, [(example[0].abs(),), (-example[0].abs(),)])


def test_a_channels_last_input(tmp_path):
    net = Net(lambda m, x: m.b(m.a(x)), a=nn.Conv2d(3, 4, 3), b=nn.Conv2d(4, 4, 1))
    example = (torch.randn(1, 3, 6, 6).to(memory_format=torch.channels_last),)
    same_outputs(both((net, example), plan(float=["b"]), tmp_path), [example])


def test_a_transformer_with_portable_ops_between_delegates(tmp_path):
    model = transformer()
    same_outputs(both(model, plan(dynamic=["b"]), tmp_path), [model[1]])


def test_the_other_backends_and_schemes(tmp_path):
    targets = {
        "a": {"backend": "xnnpack", "quantization": "int4-grouped"},
        "b": {"backend": "xnnpack", "quantization": "fp16"},
        "c": {"backend": "openvino"},
        "d": {"backend": "vulkan"},
        "e": {"backend": "vgf"},
        "f": {"backend": "coreml", "quantization": "none"},
    }
    net = Net(
        lambda m, x: m.f(m.e(m.d(m.c(m.b(m.a(x)))))), **{n: nn.Linear(32, 32) for n in targets}
    )
    rules = [{"target": name, "modules": [name]} for name in targets]
    chosen = {"targets": targets, "default": "a", "rules": rules}
    _, made = both((net, (torch.randn(2, 32),)), chosen, tmp_path, WITH_PYDANTIC)
    assert len(outline(made)[0]) == 6


def test_outside_adapters_from_a_package_and_from_a_file(adapter_file, tmp_path):  # noqa: F811
    file = tmp_path / "npus.py"
    file.write_text(
        f"import sys\nsys.path.append({str(EXAMPLES)!r})\n"
        "from hetq_example_npus import npu_a, npu_b\n"
        "class A(npu_a.NpuA): pass\nclass B(npu_b.NpuB): pass\n"
    )
    registry.register_file(file)
    registry.register_file(adapter_file)
    chosen = json.loads((EXAMPLES / "plan.json").read_text())
    chosen["targets"]["cpu"] = {"backend": "beside"}
    chosen["rules"] = [{"target": "npu_a", "modules": ["a"]}, {"target": "npu_b", "modules": ["b"]}]
    (elsewhere := tmp_path / "elsewhere").mkdir()
    model = linears(lambda m, x: m.c(m.b(m.a(x)))), (torch.randn(2, 8),)
    built, made = both(model, chosen, elsewhere, WITH_PYDANTIC)
    assert made == built
    assert outline(made)[0] == ["NpuABackend", "NpuBBackend", "XnnpackBackend"]
