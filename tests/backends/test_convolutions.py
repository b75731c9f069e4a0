"""Convolutions that Arm's own flows stumble on, judged against eager PyTorch."""

import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from support import norm, samples
from torch import nn

import hetq


def quick_first(cases):
    first, *rest = cases
    return [first, *(pytest.param(name, marks=pytest.mark.extras) for name in rest)]


def built_on(target, layers, shape):
    """The result, once every op is known to be on the target and the output to be right."""
    module, example = nn.Sequential(*layers).eval(), (torch.randn(shape),)
    plan = {"targets": {"only": target}, "default": "only"}
    with hetq.open((module, example), samples(example), plan) as project:
        result = project.verify()
    assert result.ok, result.findings
    assert {node.actual for node in result.nodes.values()} == {"only"}, result.findings
    assert result.accuracy.measured_on == "reference" and result.accuracy.sqnr_db > 28
    return result, deserialize_pte_binary(result.pte).program.execution_plan[0]


DILATED = {
    "dense and depthwise": lambda: [
        nn.Conv2d(6, 6, 3, dilation=(1, 3), padding=2),
        nn.ReLU(),
        nn.Conv2d(6, 6, 3, dilation=2, groups=6, bias=False),
    ],
    "strided": lambda: [nn.Conv2d(6, 4, (2, 3), stride=2, dilation=3), norm(4)],
    "grouped": lambda: [nn.Conv2d(6, 4, 3, dilation=2, groups=2)],
    "one axis": lambda: [nn.Flatten(2), nn.Conv1d(6, 4, 3, dilation=4)],
}


@pytest.mark.parametrize("case", quick_first(DILATED))
def test_cortex_m_runs_a_dilated_convolution(case):
    _, method = built_on({"backend": "cortex-m"}, DILATED[case](), (1, 6, 11, 11))
    assert any("conv2d" in op.name and "cortex_m::" in op.name for op in method.operators)


def test_the_dilated_reference_is_exact_and_upstreams_still_needs_it():
    from executorch.backends.cortex_m.ops import operators

    import hetq.upstream.arm.cortex_m  # noqa: F401

    image = torch.randint(-255, 256, (1, 64, 5, 5), dtype=torch.int32)
    weight = torch.randint(-127, 128, (1, 64, 3, 3), dtype=torch.int32)
    bias = torch.tensor([2**30 + 1], dtype=torch.int32)
    wanted = (image[..., ::2, ::2] * weight).sum() + bias
    assert operators.F.conv2d(image, weight, bias, dilation=(2, 2)).item() == wanted.item()
    with pytest.raises(NotImplementedError):
        nn.functional.conv2d(image, weight, bias, dilation=(2, 2))


GROUPED = {
    "beside a dense one": lambda: [
        nn.ConvTranspose2d(6, 9, 2, stride=2, groups=3),
        nn.ReLU(),
        nn.Conv2d(9, 4, 1),
    ],
    "depthwise": lambda: [nn.ConvTranspose2d(6, 6, 4, 2, 1, groups=6, bias=False)],
    "square": lambda: [nn.ConvTranspose2d(6, 6, 3, groups=2)],
    "with a norm": lambda: [nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2), norm(4), nn.ReLU()],
}


@pytest.mark.parametrize("case", quick_first(GROUPED))
def test_ethos_u_takes_a_grouped_deconvolution_with_one_scale(case):
    result, method = built_on({"backend": "ethos-u"}, GROUPED[case](), (1, 6, 5, 4))
    assert [delegate.id for delegate in method.delegates] == ["EthosUBackend"]
    assert len(result.nodes["conv_transpose2d"].input_qparams["0.weight"].scales) == 1
    if dense := result.nodes.get("conv2d"):
        assert len(dense.input_qparams["2.weight"].scales) == 4


@pytest.mark.extras
def test_a_grouped_deconvolution_has_16_bit_activations_too():
    target = {"backend": "ethos-u", "quantization": "a16w8"}
    result, _ = built_on(target, GROUPED["square"](), (1, 6, 5, 4))
    assert result.nodes["conv_transpose2d"].qparams.dtype == "int16"
