from itertools import permutations

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.lowered_backend_module import get_lowered_submodules
from support import TARGETS, Block, Net, cnn, on_runtime, plan, samples, sqnr, transformer
from torch import nn
from torchao.quantization import pt2e
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import ComposableQuantizer

import hetq
from hetq.backends import registry
from hetq.ir import ops
from hetq.ir.origin import origin_of
from hetq.plan import Target

ORDERS = list(permutations(["tosa", "tosa16", "cpu"]))


def small_cnn():
    return Net(
        lambda m, x: m.c(m.b(m.a(x)).flatten(1)),
        a=Block(4),
        b=nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU()),
        c=nn.Linear(16, 8),
    ), (torch.randn(1, 4, 4, 4),)


def calibrated(program, quantizer, data):
    prepared = prepare_pt2e(program.module(check_guards=False), quantizer)
    with torch.no_grad():
        for sample in data:
            prepared(*sample)
    return convert_pt2e(prepared, fold_quantize=quantizer.fold_quantize)


def lowered(converted, example, partitioners):
    exported = torch.export.export(converted, example)
    return to_edge_transform_and_lower(exported, partitioner=partitioners)


def target_of(delegate):
    if delegate.backend_id == "XnnpackBackend":
        return "cpu"
    return "tosa16" if any(b"int16" in spec.value for spec in delegate.compile_specs) else "tosa"


def delegates(edge):
    """For each delegate in running order, its target and the user's ops that have work in it."""
    found = []
    for _, delegate, _ in get_lowered_submodules(edge.exported_program().graph_module):
        calls = [n for n in delegate.original_module.graph.nodes if n.op == "call_function"]
        work = {origin_of(n) for n in calls if ops.family_of(n.target) not in ops.QDQ}
        found.append((target_of(delegate), work - {None}))
    return found


class Compiled(torch.fx.Interpreter):
    """Runs the TOSA delegates' bytes on the reference model."""

    def call_function(self, target, args, kwargs):
        if (
            target is torch.ops.higher_order.executorch_call_delegate
            and target_of(args[0]) != "cpu"
        ):
            code = hetq.backends.DelegateCode("", args[0].processed_bytes, ())
            return registry.adapter(Target(backend="tosa")).create().run(code, args[1:])
        return super().call_function(target, args, kwargs)


def check_against_engine(module, example, chosen, reverse):
    # An SQNR of a few dozen outputs is itself uncertain by a decibel.
    data, program = samples(example, 32), torch.export.export(module, example)
    with hetq.open(program, data, chosen | {"rewrites": False}) as project:
        engine = project.verify()
    quantizer, partitioners = hetq.compose(program, chosen, data)
    assert isinstance(quantizer, ComposableQuantizer)
    converted = calibrated(program, quantizer, data)
    edge = lowered(converted, example, partitioners[:: -1 if reverse else 1])

    found = delegates(edge)
    assert sorted(t for t, _ in found) == sorted(d.target for d in engine.delegates)
    for target, names in found:
        assert names and {engine.nodes[name].actual for name in names} == {target}
    left = {
        origin_of(node)
        for node in edge.exported_program().graph.nodes
        if node.op == "call_function"
        if ops.family_of(node.target) not in {*ops.QDQ, "getitem", "executorch_call_delegate"}
    }
    assert left - {None} <= {name for name, node in engine.nodes.items() if node.reason}

    run = Compiled(edge.exported_program().module(check_guards=False)).run
    got, wanted = (torch.cat([call(*sample) for sample in data]) for call in (run, module))
    assert sqnr(wanted, got) == pytest.approx(engine.accuracy.sqnr_db, abs=1)
    assert edge.to_executorch().buffer


def test_three_targets_match_the_engine():
    check_against_engine(*small_cnn(), plan("cpu", tosa=["a"], tosa16=["b"]), reverse=True)


@pytest.mark.extras
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
@pytest.mark.parametrize(
    ("make", "blocks"),
    [
        (cnn, (["stem", "a"], ["b"], ["c"])),
        (transformer, (["a.norm", "a.qkv", "a.mlp"], ["b"], [])),
    ],
    ids=["cnn", "transformer"],
)
def test_any_order_of_targets_matches_the_engine(make, blocks, order):
    rules = {target: modules for target, modules in zip(order, blocks, strict=True) if modules}
    check_against_engine(*make(), plan(order[-1], **rules), reverse=ORDERS.index(order) % 2)


@pytest.mark.extras
def test_qat_trains_every_region_and_lowers():
    module, example = small_cnn()
    program = torch.export.export(module, example)
    quantizer, partitioners = hetq.compose(program, plan("cpu", tosa=["a"], tosa16=["b"]))
    prepared = prepare_qat_pt2e(program.module(check_guards=False), quantizer)
    fakes = [m for m in prepared.modules() if isinstance(m, pt2e.FakeQuantizeBase)]
    assert {torch.int8, torch.int16} <= {fake.dtype for fake in fakes}

    optimizer, losses = torch.optim.SGD(prepared.parameters(), lr=0.05), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(prepared(*example).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    weights = [p for name, p in prepared.named_parameters() if p.dim() > 1]
    assert len(weights) == 4 and all(weight.grad.any() for weight in weights)

    converted = pt2e.move_exported_model_to_eval(convert_pt2e(prepared))
    found = delegates(lowered(converted, example, partitioners))
    assert [target for target, _ in found] == ["tosa", "tosa16", "cpu"]


def test_a_float_target_beside_a_quantized_one_stays_float():
    module, example = small_cnn()
    program, data = torch.export.export(module, example), samples(example)
    quantizer, partitioners = hetq.compose(program, plan("float", cpu=["b"]))
    converted = calibrated(program, quantizer, data)
    assert sum("dequantize_per_channel" in str(n.target) for n in converted.graph.nodes) == 1
    edge = lowered(converted, example, partitioners)
    assert len(delegates(edge)) == 3
    assert sqnr(module(*data[0]), on_runtime(edge.to_executorch().buffer)(*data[0])[0]) > 25


def test_a_batch_norm_cut_from_its_convolution_is_refused():
    with pytest.raises(hetq.HetqError, match="conv2d is on cpu and batch_norm on float"):
        hetq.compose(torch.export.export(*small_cnn()), plan("cpu", float=["a.bn1"]))


def test_another_programs_graph_is_refused():
    quantizer, _ = hetq.compose(torch.export.export(*small_cnn()), plan("float"))
    other = torch.export.export(nn.Linear(2, 2), (torch.randn(1, 2),))
    with pytest.raises(hetq.InputError, match="named conv2d"):
        prepare_pt2e(other.module(), quantizer)


@pytest.mark.extras
def test_openvino_composes_alone_but_not_with_folded_weights():
    module, example = small_cnn()
    program, data = torch.export.export(module, example), samples(example)
    targets = {"targets": {**TARGETS, "ov": {"backend": "openvino"}}}
    with pytest.raises(hetq.HetqError, match=r"ov needs convert_pt2e\(fold_quantize=False\)"):
        hetq.compose(program, plan("cpu", ov=["a"]) | targets)
    quantizer, partitioners = hetq.compose(program, plan("float", ov=["a"]) | targets)
    edge = lowered(calibrated(program, quantizer, data), example, partitioners)
    assert sqnr(module(*data[0]), on_runtime(edge.to_executorch().buffer)(*data[0])[0]) > 25
