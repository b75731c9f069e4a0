from dataclasses import replace

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.exir._serialize._program import deserialize_pte_binary
from support import TARGETS, Net, cnn, kinds, samples, sqnr, stock_quantized, transformer
from test_exports import run_script
from torch import nn
from torch.nn import functional

import hetq
from hetq.errors import HetqError

MCU = {"backend": "cortex-m"}
ALONE = {"targets": {"mcu": MCU}, "default": "mcu"}


def method(pte):
    return deserialize_pte_binary(pte).program.execution_plan[0]


def instructions(pte):
    """Each one's operator, or its delegate's backend."""
    plan = method(pte)
    return [
        plan.operators[call.op_index].name
        if hasattr(call, "op_index")
        else plan.delegates[call.delegate_index].id
        for call in (each.instr_args for each in plan.chains[0].instructions)
    ]


def operands(pte):
    """Each instruction's arguments and each delegate's bytes, however constants are numbered."""
    program = deserialize_pte_binary(pte).program
    plan = program.execution_plan[0]

    def value(index):
        held = plan.values[index].val
        if hasattr(held, "data_buffer_idx"):
            return replace(held, data_buffer_idx=program.constant_buffer[held.data_buffer_idx])
        return list(map(value, held.items)) if type(held).__name__ == "IntList" else held

    calls = [list(map(value, each.instr_args.args)) for each in plan.chains[0].instructions]
    return calls, program.backend_delegate_data, plan.non_const_buffer_sizes


def stock(module, example, data, core="cortex-m55"):
    from executorch.backends.cortex_m.edge_compile_config import cortex_m_edge_compile_config
    from executorch.backends.cortex_m.passes import CortexMPassManager
    from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
    from executorch.backends.cortex_m.target_config import CortexMTargetConfig

    quantized = stock_quantized(module, example, data, CortexMQuantizer(use_explicit_layout=True))
    config = CortexMTargetConfig.from_target_string(core)
    return to_edge_transform_and_lower(
        torch.export.export(quantized, example),
        transform_passes=CortexMPassManager(target_config=config, use_explicit_layout=True),
        compile_config=cortex_m_edge_compile_config(),
    )


def conv(**options):
    return nn.Conv2d(4, 4, 3, padding=1, **options)


def varied():
    def forward(m, x):
        joined = torch.cat([functional.hardswish(m.a(x)), functional.silu(m.b(x))], 1).relu()
        return m.c(functional.max_pool2d(joined[:, 2:6], 2)).tanh()

    return Net(forward, a=conv(), b=conv(groups=4), c=conv()), (torch.randn(1, 4, 8, 8),)


@pytest.mark.parametrize(("make", "core"), [(cnn, "cortex-m55"), (varied, "cortex-m4")])
def test_one_target_gives_the_stock_flows_kernels(make, core):
    module, example = make()
    data = samples(example)
    plan = {"targets": {"mcu": MCU | {"options": {"target": core}}}, "default": "mcu"}
    with hetq.open((module, example), data, plan) as project:
        result = project.verify()
    assert result.ok and not result.findings and len(result.delegates) == 1
    theirs = stock(module, example, data, core)
    run = theirs.exported_program().module(check_guards=False)
    db = sqnr(torch.cat([module(*s) for s in data]), torch.cat([run(*s) for s in data]))
    assert result.accuracy.measured_on == "reference"
    assert result.accuracy.sqnr_db == pytest.approx(db, abs=1)
    pte = theirs.to_executorch().buffer
    assert instructions(result.pte) == instructions(pte)
    # The arena holds the scratch buffers, whose sizes depend on the core.
    assert method(result.pte).non_const_buffer_sizes == method(pte).non_const_buffer_sizes


@pytest.mark.extras
def test_attention_has_kernels_for_its_products_around_a_float_scaling():
    module, example = transformer()
    with hetq.open((module, example), samples(example), ALONE) as project:
        result = project.verify()
    assert result.ok and result.accuracy.sqnr_db > 25 and "partly-delegated" in kinds(result)
    made = instructions(result.pte)
    assert made.count("cortex_m::quantized_batch_matmul") == 4 and "aten::bmm" not in made


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.cumsum(1), "leaves cumsum in float"),
        (lambda x: x.amax(1), "make no kernel of amax"),
        (lambda x: functional.max_pool2d(x, 2, dilation=2), "has no dilation"),
    ],
)
def test_an_op_with_no_kernel_falls_back_as_predicted(function, words):
    made = Net(lambda m, x: function(m.a(x)), a=conv()), (torch.randn(1, 4, 8, 8),)
    plan = {
        "targets": {"mcu": MCU, "cpu": TARGETS["float"]},
        "default": "cpu",
        "rules": [{"target": "mcu", "modules": ["a"]}],
    }
    with hetq.open(made, samples(made[1]), plan) as project:
        project.place("mcu", nodes=[node.name for node in project.graph.ops])
        predicted, verified = project.predict(), project.verify()
    for result in (predicted, verified):
        first, last = result.nodes.values()
        assert first.actual == "mcu" and last.actual != "mcu" and words in last.reason
    assert verified.ok and "backend-raised" not in kinds(verified)


def test_a_dynamic_batch_keeps_only_the_convolution_off():
    net = Net(lambda m, x: m.b(m.a(x).flatten(1)).sigmoid(), a=conv(), b=nn.Linear(64, 4))
    shapes = (({0: torch.export.Dim("batch", max=8)},),)
    program = torch.export.export(net, (torch.randn(2, 4, 4, 4),), dynamic_shapes=shapes)
    with hetq.open(program, [(torch.randn(n, 4, 4, 4),) for n in (2, 3, 5)], ALONE) as project:
        result = project.verify()
    assert result.ok and "static shape" in result.nodes["conv2d"].reason
    assert "cortex_m::quantized_linear" in instructions(result.pte)


def test_an_average_that_must_stay_in_float_gets_no_kernel():
    """Arm's passes would fold its neighbours' grids into a kernel that cannot rescale."""
    net = Net(lambda m, x: m.b(m.a(x).mean((2, 3))), a=conv(bias=False), b=nn.Linear(4, 4, False))
    example = (torch.randn(1, 4, 48, 48),)
    with hetq.open((net, example), samples(example), ALONE) as project:
        result = project.verify()
    assert result.ok and not {"backend-raised", "imprecise"} & kinds(result).keys()
    assert "kept in float" in result.nodes["mean"].reason


@pytest.fixture(scope="module")
def mixed():
    torch.manual_seed(0)
    made = cnn()
    plan = {
        "targets": {"mcu": MCU, "npu": TARGETS["u55"], "cpu": TARGETS["cpu"]},
        "default": "mcu",
        "rules": [{"target": "npu", "modules": ["b"]}, {"target": "cpu", "modules": ["head"]}],
    }
    with hetq.open(made, samples(made[1]), plan) as project:
        yield project


def test_kernels_are_linked_beside_delegates_and_pass_them_integers(mixed):
    result = mixed.verify()
    assert result.ok and result.deployable and result.accuracy.sqnr_db > 30
    assert [delegate.target for delegate in result.delegates] == ["mcu", "npu", "mcu", "cpu"]
    assert "float" not in [boundary.kind for boundary in result.boundaries[:2]]
    made = instructions(result.pte)
    assert [name for name in made if "cortex_m::" not in name] == [
        "EthosUBackend",
        "XnnpackBackend",
    ]
    assert made.count("cortex_m::quantized_conv2d_nhwc") == 5


def test_the_etrecord_ties_each_kernel_to_its_op(mixed, tmp_path):
    from executorch.devtools.etrecord import parse_etrecord

    (tmp_path / "record").write_bytes(mixed.export("etrecord")["model.etrecord"])
    record = parse_etrecord(str(tmp_path / "record"))
    ops = {
        n.meta.get("debug_handle"): str(n.target) for n in record.edge_dialect_program.graph.nodes
    }
    handles = record._debug_handle_map["forward"]
    made = instructions(mixed.verify().pte)
    held = {handles[str(n)] for n, name in enumerate(made) if "conv2d" in name}
    assert len(held) == 5 and all("convolution" in ops[handle] for handle in held)


@pytest.mark.extras
def test_the_script_rebuilds_the_kernels_without_hetq(mixed, tmp_path):
    made, built = run_script(mixed, tmp_path), mixed.verify().pte
    assert instructions(made) == instructions(built)
    assert operands(made) == operands(built)


def test_compose_refuses_passes_that_it_cannot_scope():
    program = torch.export.export(nn.Sequential(nn.Linear(4, 4)).eval(), (torch.randn(1, 4),))
    with pytest.raises(HetqError, match="mcu has no partitioner"):
        hetq.compose(program, ALONE)


def test_arms_passes_still_read_the_quantizers_mark():
    from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer

    from hetq.upstream.arm.annotations import is_quantized

    net, example = Net(lambda m, x: m.a(x).cumsum(1), a=nn.Linear(4, 4)), (torch.randn(1, 4),)
    graph = stock_quantized(net, example, [example], CortexMQuantizer()).graph
    assert [node.name for node in graph.nodes if is_quantized(node)] == ["linear"]
