"""An op that 8 bits would wreck gets 16 inside its NPU's delegate, and is right when it runs."""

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


def test_without_widen_those_ops_leave_the_npu():
    result = verified(loud_row(300), "ethos-u", widen=False)
    assert [result.nodes[name].actual for name in ("add", "layer_norm")] == ["portable"] * 2
    assert result.ok and "widened" not in kinds(result)


def test_a_norm_whose_rows_may_not_be_scaled_leaves_the_npu():
    result = verified(loud_row(300), "ethos-u", rewrites=False)
    assert [result.nodes[name].actual for name in ("add", "layer_norm")] == ["npu", "portable"]
    assert result.accuracy.sqnr_db > 25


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


def test_a_written_out_norm_of_extreme_outliers_stays_in_float():
    rows = torch.randn(16, 64)
    rows[0, 0] = 3000
    module = Net(lambda m, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
    for scheme in ("int8", "a16w8"):
        result = verified((module, (rows,)), "ethos-u", scheme)
        assert "rsqrt" in kinds(result)["kept-in-float"].nodes and result.accuracy.sqnr_db > 40
