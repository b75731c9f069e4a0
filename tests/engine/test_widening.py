"""An op that 8 bits would wreck gets 16 inside its NPU's delegate, and is right when it runs."""

import math

import pytest
import torch
from support import Net, kinds
from torch import nn
from torch.nn import functional as F

import hetq
from hetq.backends.qnn import libraries

on_hexagon = pytest.mark.skipif(not libraries.find().folder, reason="needs hetq[qnn]")
NPUS = ["ethos-u", pytest.param("qnn", marks=[pytest.mark.extras, on_hexagon])]


def verified(case, backend, scheme="int8", rules=(), rewrites=True, **options):
    targets = {
        "npu": {"backend": backend, "quantization": scheme, "options": options},
        "cpu": {"backend": "xnnpack"},
        "float": {"backend": "xnnpack", "quantization": "none"},
    }
    plan = {"targets": targets, "default": "npu", "rules": rules, "rewrites": rewrites}
    with hetq.open(case, "example", plan) as project:
        return project.verify()


def loud_row(peak):
    """A residual stream in which one token has one huge value."""
    spike = torch.zeros(16, 64)
    spike[0, 0] = peak
    parts = {"encode": nn.Linear(64, 64), "norm": nn.LayerNorm(64), "decode": nn.Linear(64, 64)}
    module = Net(lambda m, x: m.decode(m.norm(m.encode(x) + m.spike)), spike=spike, **parts)
    return module, (torch.randn(16, 64),)


def masked_attention():
    mask = (torch.arange(32) < 20).expand(1, 1, 32, 32).clone()
    module = Net(lambda m, q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask))
    return module, (*torch.randn(3, 1, 2, 32, 16), mask)


@pytest.mark.parametrize("backend", NPUS)
def test_a_loud_residual_stream_stays_in_one_delegate(backend):
    result = verified(case := loud_row(300), backend)
    assert len(result.delegates) == 1
    assert {node.actual for node in result.nodes.values()} == {"npu"}
    widened = {name for each in result.findings if each.kind == "widened" for name in each.nodes}
    assert widened == {"add", "layer_norm"}
    assert result.ok and result.accuracy.measured_on == "reference"
    assert result.accuracy.sqnr_db > 25
    assert verified(case, backend, guards=False).accuracy.sqnr_db < 10


@pytest.mark.parametrize("off", ["widen", "rewrites"])
def test_without_widening_those_ops_leave_the_npu(off):
    result = verified(loud_row(300), "ethos-u", **{off: False})
    assert [result.nodes[name].actual for name in ("add", "layer_norm")] == ["portable"] * 2
    assert result.ok and "widened" not in kinds(result)


@pytest.mark.parametrize("backend", NPUS)
def test_a_join_of_very_different_ranges_keeps_its_small_part(backend):
    def boxes_and_scores(m, x):
        return torch.cat([m.boxes(x) * 640, m.scores(x).sigmoid()], -1).transpose(0, 1)

    module = Net(boxes_and_scores, boxes=nn.Linear(16, 4), scores=nn.Linear(16, 4))
    result = verified((module, (torch.randn(32, 16),)), backend)
    assert result.nodes["cat"].actual == "npu" and result.ok, result.findings[0].message


@pytest.mark.parametrize("backend", NPUS)
@pytest.mark.parametrize("on_cpu", ["encode", "decode"])
def test_a_widened_op_may_stand_at_a_cut(backend, on_cpu):
    result = verified(loud_row(300), backend, rules=[{"target": "cpu", "modules": [on_cpu]}])
    assert [each.target for each in result.delegates].count("npu") == 1
    assert result.ok and result.accuracy.sqnr_db > 25


@pytest.mark.parametrize("backend", NPUS)
@pytest.mark.parametrize("scheme", ["int8", "a16w8"])
def test_a_mask_leaves_attention_its_16_bits(backend, scheme):
    result = verified(masked_attention(), backend, scheme)
    assert result.nodes["scaled_dot_product_attention"].actual == "npu"
    assert result.ok and result.accuracy.sqnr_db > 40


def test_a_16_bit_norm_of_small_values_is_right_on_the_reference_model():
    rows = 0.02 * torch.randn(16, 64) * torch.linspace(0.2, 2, 16)[:, None]
    result = verified((nn.LayerNorm(64).eval(), (rows,)), "ethos-u", "a16w8")
    assert result.ok and result.accuracy.sqnr_db > 45


@pytest.mark.parametrize("backend", NPUS)
@pytest.mark.parametrize("scheme", ["int8", "a16w8"])
def test_a_written_out_norm_of_extreme_outliers_stays_on_the_npu(backend, scheme):
    rows = torch.randn(16, 64)
    rows[0, 0] = 600
    module = Net(lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
    result = verified((module, (rows,)), backend, scheme)
    assert {node.actual for node in result.nodes.values()} == {"npu"}
    assert result.ok and result.accuracy.sqnr_db > 30
    assert verified((module, (rows,)), backend, "a16w8", rewrites=False).delegates == ()


LOWEST = torch.finfo(torch.float32).min
MASKS = {
    "flags": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, keep),
    "filled": lambda q, k, v, keep: (q @ k.mT).masked_fill(~keep, -math.inf).softmax(-1) @ v,
    "added": lambda q, k, v, keep: (q @ k.mT + (1.0 - keep.float()) * -1e9).softmax(-1) @ v,
    "chosen": lambda q, k, v, keep: F.scaled_dot_product_attention(
        q, k, v, torch.where(keep, q @ k.mT, LOWEST)
    ),
}


@pytest.mark.parametrize("backend", NPUS)
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_calibration_never_uses_still_masks_on_the_npu(backend, name):
    q, k, v, _ = masked_attention()[1]
    keep = (torch.arange(32) < 30).expand(1, 1, 32, 32).clone()
    v[..., 30:, :] = 3 * torch.randn(16).sign()
    # Scores this small are not hidden by being clipped to the lowest one.
    used, unused = ((q / 20, k, v, mask) for mask in (keep, torch.ones_like(keep)))
    module, targets = Net(lambda m, *given: MASKS[name](*given)), {"npu": {"backend": backend}}
    plan = {"targets": targets, "default": "npu"}
    with hetq.open((module, used), [unused], plan, eval_data=[used]) as project:
        result = project.verify()
    assert "kept-in-float" not in kinds(result) and len(result.delegates) == 1
    assert result.ok, result.findings[0].message
    assert result.accuracy.sqnr_db > 30


@pytest.mark.parametrize("backend", NPUS)
def test_so_does_a_float_mask_that_is_an_input(backend):
    q, k, v, _ = masked_attention()[1]
    v[..., 30:, :] = 3 * torch.randn(16).sign()
    mask = torch.zeros(32, 32).index_fill(1, torch.tensor([30, 31]), -math.inf)
    used, unused = ((q / 20, k, v, each) for each in (mask, torch.zeros_like(mask)))
    module = Net(lambda m, q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask[None, None]))
    plan = {"targets": {"npu": {"backend": backend}}, "default": "npu"}
    with hetq.open((module, used), [unused], plan, eval_data=[used]) as project:
        result = project.verify()
    assert len(result.delegates) == 1 and result.accuracy.sqnr_db > 30


@pytest.mark.parametrize("backend", NPUS)
@pytest.mark.parametrize("name", ["filled", "added"])
def test_a_mask_may_come_from_the_cpu(backend, name):
    case = Net(lambda m, *given: MASKS[name](*given)), masked_attention()[1]
    on_cpu = ["masked_fill"] if name == "filled" else ["to", "rsub", "mul"]
    result = verified(case, backend, "a16w8", [{"target": "float", "nodes": on_cpu}])
    assert result.nodes["softmax"].actual == "npu"
    assert result.ok and result.accuracy.sqnr_db > 35


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, keep: (x.abs() * -1e4).softmax(-1),
        lambda m, x, keep: x.masked_fill(~keep, -1e4).log_softmax(-1),
        lambda m, x, keep: ((y := x.masked_fill(~keep, -1e4)).softmax(-1), y),
    ],
    ids=["a temperature", "a logarithm", "returned"],
)
def test_a_low_constant_whose_value_matters_is_not_raised(function):
    inputs = torch.randn(4, 32) / 1e3, torch.arange(32) < 20
    result = verified((Net(function), inputs), "ethos-u")
    assert "kept-in-float" in kinds(result) and result.accuracy.sqnr_db > 20


def test_attention_to_many_keys_is_widened():
    inputs = torch.randn(1, 1, 4, 8), *torch.randn(2, 1, 1, 2048, 8)
    case = Net(lambda m, q, k, v: F.scaled_dot_product_attention(q, k, v)), inputs
    assert "so many keys" in kinds(verified(case, "ethos-u"))["widened"].message


@pytest.mark.parametrize("backend", NPUS)
def test_a_table_of_relative_positions_is_built_in(backend):
    def forward(m, x):
        apart = (torch.arange(16)[:, None] - torch.arange(16)).abs()
        buckets = torch.where(apart < 4, apart, 4 + (apart.float() / 4).log().mul(2).long())
        return x + m.bias(buckets)

    case = Net(forward, bias=nn.Embedding(8, 4)), (torch.randn(16, 16, 4),)
    result = verified(case, backend)
    assert result.ok and result.accuracy.sqnr_db > 30
    assert not [op for op in result.needs.operators if "log" in op or "where" in op]


@pytest.mark.extras
@on_hexagon
@pytest.mark.parametrize("scheme", ["int8", "a16w8"])
def test_a_norms_largest_bias_keeps_its_sign_on_hexagon(scheme):
    norm = nn.LayerNorm(64).eval()
    norm.bias.data[0] = 4
    assert verified((norm, (torch.randn(16, 64),)), "qnn", scheme).accuracy.sqnr_db > 30
