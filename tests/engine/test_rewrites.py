"""A rewritten op is delegated, and computes what eager PyTorch does, on the runtime."""

import math

import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from support import Net, kinds, on_runtime, plan, sqnr
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import hetq
from hetq.compile.rewrites import _recipes as recipes
from hetq.compile.rewrites import attention, rewritten

sdpa = F.scaled_dot_product_attention


def built(net, inputs, the_plan=None, shapes=None):
    model = (net, inputs, (shapes,)) if shapes else (net, inputs)
    with hetq.open(model, "example", the_plan or plan("float")) as project:
        result = project.verify()
    assert result.pte, result.findings[0]
    return result


def kernels(result):
    [method] = deserialize_pte_binary(result.pte).program.execution_plan
    return {operator.name.partition("::")[2] for operator in method.operators}


def heads(count=4, length=5):
    return torch.randn(2, count, length, 8)


def with_an_empty_row(mask):
    mask[0, ..., 2, :] = False
    return mask


def additive(mask):
    return torch.randn(mask.shape).masked_fill(~mask, -math.inf)


ATTENTIONS = {
    "plain": (lambda m, q, k, v: sdpa(q, k, v, scale=0.7), lambda: (heads(), heads(), heads())),
    "causal": (
        lambda m, q, k, v: sdpa(q, k, v, is_causal=True),
        lambda: (heads(), heads(length=7), heads(length=7)),
    ),
    "grouped and masked": (
        lambda m, q, k, v, mask: sdpa(q, k, v, mask, enable_gqa=True),
        lambda: (heads(), heads(2), heads(2), with_an_empty_row(torch.rand(2, 1, 5, 5) > 0.3)),
    ),
    "with a float mask": (
        lambda m, q, k, v, mask: sdpa(q, k, v, mask),
        lambda: (
            heads(),
            heads(),
            heads(),
            additive(with_an_empty_row(torch.rand(2, 4, 5, 5) > 0.3)),
        ),
    ),
    "written out": (
        lambda m, q, k, v: (q @ k.transpose(2, 3) / 3).softmax(-1) @ v,
        lambda: (heads(), heads(), heads()),
    ),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_leaves_no_work_on_its_scores_to_portable_kernels(name):
    function, make = ATTENTIONS[name]
    result = built(net := Net(function), make())
    assert kernels(result).isdisjoint(
        {"expand_copy", "where", "full_like", "_softmax", "bmm", "eq"}
    )
    assert "rewritten" in kinds(result)
    assert any("batched product" in what for n in result.nodes.values() for what in n.changes)
    assert sqnr(net(*(inputs := make())), on_runtime(result.pte)(*inputs)[0]) > 100


def test_a_row_that_only_later_data_masks_wholly_gives_zeros_as_in_torch():
    net, tensors = (
        Net(lambda m, q, mask: sdpa(q, q, q, mask)),
        (heads(), torch.ones(2, 1, 5, 5) > 0),
    )
    run = on_runtime(built(net, tensors).pte)
    assert not run(tensors[0], with_an_empty_row(tensors[1].clone()))[0][0, :, 2].any()


def test_causal_attention_of_any_length():
    def forward(m, x):
        split = x.view(1, x.shape[1], 2, 4).transpose(1, 2)
        return sdpa(split, split, split, is_causal=True)

    shapes = ({1: Dim("t", min=2, max=12)},)
    result = built(net := Net(forward), (torch.randn(1, 5, 8),), shapes=shapes)
    assert "expand_copy" not in kernels(result)
    for x in (torch.randn(1, length, 8) for length in (2, 9, 12)):
        assert sqnr(net(x), on_runtime(result.pte)(x)[0]) > 100


def test_rewrites_can_be_turned_off_and_prediction_knows_them():
    function, make = ATTENTIONS["plain"]
    for wanted in (True, False):
        with hetq.open(
            (Net(function), make()), plan=plan("float") | {"rewrites": wanted}
        ) as project:
            predicted, result = project.predict(), project.verify()
        assert ("expand_copy" in kernels(result)) != wanted
        assert ("partly-delegated" in kinds(predicted)) != wanted


def test_a_resized_position_table_is_computed_once():
    net = Net(
        lambda m, x: x + F.interpolate(m.table, (4, 4), mode="bicubic"),
        table=torch.randn(1, 8, 9, 9),
    )
    result = built(net, inputs := (torch.randn(1, 8, 4, 4),))
    assert kernels(result) == set()
    assert sqnr(net(*inputs), on_runtime(result.pte)(*inputs)[0]) > 100


def test_a_constant_that_would_bloat_the_program_is_still_made_at_run_time():
    net = Net(lambda m, x: x + m.row.expand(512, 512).sin(), row=torch.randn(512))
    assert len(built(net, (torch.randn(512, 512),)).pte) < 20_000


@pytest.mark.parametrize(("target", "bytes_each"), [("cpu", 1), ("dynamic", 1), ("float", 4)])
def test_an_embedding_has_8_bit_rows_on_a_quantized_target(target, bytes_each):
    net = Net(lambda m, ids: m.table(ids), table=nn.Embedding(2000, 64))
    result = built(net, (torch.randint(2000, (1, 9)),), plan(target))
    assert len(result.pte) == pytest.approx(2000 * 64 * bytes_each, rel=0.1)
    ids = torch.randint(2000, (1, 9))
    assert sqnr(net(ids), on_runtime(result.pte)(ids)[0]) > 38


def test_a_rewrite_that_gives_other_values_is_not_used(monkeypatch):
    from hetq.backends import registry
    from hetq.ir.float_model import SourceModel

    inputs = heads(), torch.rand(2, 1, 5, 5) > 0.3
    source = SourceModel(torch.export.export(Net(lambda m, q, mask: sdpa(q, q, q, mask)), inputs))
    adapter, program = registry.adapter(registry.FLOAT_TARGET), source.functional().program
    for lowest, used in ((-1.0, False), (attention._LOWEST, True)):
        monkeypatch.setattr(attention, "_LOWEST", lowest)
        recipes.clear()
        assert bool(rewritten(program, source.contents, adapter, lambda: inputs)[1]) == used


def test_an_embedding_has_4_bit_rows_by_choice():
    net = Net(lambda m, ids: m.table(ids), table=nn.Embedding(2000, 64))
    targets = {"cpu": {"backend": "xnnpack", "options": {"embedding_bits": 4}}}
    result = built(net, (torch.randint(2000, (1, 9)),), {"targets": targets, "default": "cpu"})
    assert len(result.pte) == pytest.approx(2000 * 64 * 4.5 / 8, rel=0.05)
    ids = torch.randint(2000, (1, 9))
    assert sqnr(net(ids), on_runtime(result.pte)(ids)[0]) > 20


def test_a_table_that_is_tied_to_an_8_bit_head_is_stored_once():
    def forward(m, ids):
        return F.linear(F.layer_norm(m.body(m.table(ids)), [64]), m.table.weight)

    net = Net(forward, table=nn.Embedding(2001, 64), body=nn.Linear(64, 64))
    net.table.weight.data[7] *= 1e-3
    result = built(net, (torch.randint(2000, (1, 9)),), plan("dynamic"))
    assert len(result.pte) < 1.3 * 2001 * 64
    assert kernels(result) == {"embedding_byte", "native_layer_norm"}
    ids = torch.randint(2000, (1, 9))
    assert sqnr(net(ids), on_runtime(result.pte)(ids)[0]) > 30


FOR_NPUS = {
    "relu6": ("tosa", F.relu6),
    "1-d pools": ("tosa", lambda x: F.avg_pool1d(F.max_pool1d(x.flatten(2), 3, 2, 1), 2)),
    "a large window": ("u55", lambda x: F.avg_pool2d(x, (12, 4))),
    "an RMS norm": ("tosa", lambda x: F.rms_norm(x, [12], eps=0.1)),
    "padding": ("cpu", lambda x: F.avg_pool2d(x, 3, 1, (1, 0))),
    "the mean of an image": ("cpu", lambda x: x.relu().mean((2, 3))),
    "the mean of tokens": ("cpu", lambda x: x.flatten(2).mean(1)),
}


@pytest.mark.parametrize("name", FOR_NPUS)
@pytest.mark.extras
def test_an_op_stays_on_its_target_in_another_form(name):
    target, function = FOR_NPUS[name]
    net = Net(lambda m, x: function(m.conv(x)), conv=nn.Conv2d(4, 4, 1))
    with hetq.open((net, (torch.randn(1, 4, 12, 12),)), "example", plan(target)) as project:
        predicted, result = project.predict(), project.verify()
        plain = project.try_plan(plan(target) | {"rewrites": False})
    fell = [any(n.fell_back for n in each.nodes.values()) for each in (plain, predicted, result)]
    assert fell == [True, False, False]
    assert result.ok and len(result.delegates) == 1 and result.accuracy.sqnr_db > 25


def test_attention_is_lighter_on_portable_kernels_too():
    function, make = ATTENTIONS["plain"]
    result = built(net := Net(function), make(), plan("plain"))
    assert kernels(result).isdisjoint({"expand_copy", "where", "eq"})
    assert sqnr(net(*(inputs := make())), on_runtime(result.pte)(*inputs)[0]) > 100


@pytest.mark.extras
def test_without_guards_a_fragile_op_stays_on_the_npu():
    net, x = Net(lambda m, x: m.norm(x), norm=nn.LayerNorm(512)), torch.randn(4, 512)
    x[0, 0] = 40
    for guards in (True, False):
        targets = {"npu": {"backend": "tosa", "options": {"guards": guards}}}
        with hetq.open((net, (x,)), "example", {"targets": targets, "default": "npu"}) as project:
            assert project.lower().nodes["layer_norm"].fell_back == guards


@pytest.mark.extras
def test_arms_own_cast_of_the_indices_moves_no_op_off_the_npu():
    net = Net(lambda m, ids: m.table(ids) + m.place, table=nn.Embedding(9, 8), place=torch.randn(8))
    with hetq.open((net, (torch.randint(9, (1, 5)),)), "example", plan("u85")) as project:
        result = project.verify()
    assert result.ok and {node.actual for node in result.nodes.values()} == {"u85"}


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 2, 1, 3], [0, 1, 2]])
def test_only_a_lookup_that_moves_nothing_becomes_a_reshape(order):
    rows, columns = torch.zeros(1, 1, 1, dtype=torch.long), torch.tensor([[order]])
    net = Net(lambda m, x: x[m.rows, m.columns].float().relu(), rows=rows, columns=columns)
    result = built(net, inputs := (torch.tensor([[5, 6, 7, 8]]),))
    assert ("index" in kernels(result)) == (order != [0, 1, 2, 3])
    assert torch.equal(on_runtime(result.pte)(*inputs)[0], net(*inputs))
