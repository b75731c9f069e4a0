"""Kinds of model that the stock flow gets silently wrong, each in several shapes."""

import copy

import pytest
import torch
from support import Net, kinds, on_runtime, plan, sqnr
from torch import nn
from torch.nn import functional as F

import hetq

LOWEST = torch.finfo(torch.float32).min


def attention(mask, *extra, **parts):
    def forward(m, x, *given):
        return mask(m, m.query(x) @ x.transpose(-1, -2), *given).softmax(-1) @ x

    return Net(forward, query=nn.Linear(8, 8), **parts), (torch.randn(1, 6, 8), *extra)


def future(value):
    return torch.full((6, 6), value).triu(1)


def indexed_write(m, x):
    code = m.encode(x)
    m.memory[0:1] = 0.5 * m.memory[0:1] + code
    return m.decode(code) + m.memory.sum(0, keepdim=True)


def running_total(m, x):
    m.total.add_(m.encode(x))
    return m.decode(m.total)


def tied():
    embed, head = nn.Embedding(12, 8), nn.Linear(8, 12, bias=False)
    head.weight = embed.weight
    return Net(lambda m, i: m.head(m.embed(i).tanh()), embed=embed, head=head), (
        torch.arange(5)[None],
    )


def channels_last(*shape):
    return (torch.randn(shape).to(memory_format=torch.channels_last),)


def pair(width):
    return {"encode": nn.Linear(width, width), "decode": nn.Linear(width, width)}


RIGHT = {
    "shared layer": lambda: (
        Net(lambda m, x: m.f(m.f(x).relu()).relu(), f=nn.Linear(8, 8)),
        (torch.randn(2, 8),),
    ),
    "shared conv": lambda: (
        Net(lambda m, x: m.f(m.f(m.f(x)) * 4), f=nn.Conv2d(3, 3, 3, padding=1)),
        (torch.randn(1, 3, 6, 6),),
    ),
    "tied embedding": tied,
    "relu into cat": lambda: (
        Net(lambda m, x: torch.cat([m.f(x).relu(), x], 1), f=nn.Conv2d(3, 3, 1)),
        (torch.randn(1, 3, 16, 16),),
    ),
    "relu6 into stack": lambda: (
        Net(lambda m, x: torch.stack([x * 2, F.relu6(m.f(x))]), f=nn.Linear(8, 8)),
        (torch.randn(4, 8),),
    ),
    "additive mask": lambda: attention(lambda m, scores: scores + m.bias, bias=future(LOWEST)),
    "small mask": lambda: attention(lambda m, scores: scores + m.bias, bias=future(-100.0)),
    "masked fill": lambda: attention(
        lambda m, scores: scores.masked_fill(m.hide, -torch.inf), hide=future(1.0).bool()
    ),
    "mask from an input": lambda: attention(
        lambda m, scores, keep: scores + (1.0 - keep) * -1e4, torch.tensor([[1.0, 1, 1, 1, 0, 0]])
    ),
    "causal attention": lambda: (
        Net(
            lambda m, x: F.scaled_dot_product_attention(m.f(x), x, x, is_causal=True),
            f=nn.Linear(8, 8),
        ),
        (torch.randn(1, 2, 6, 8),),
    ),
    "wide window": lambda: (
        Net(lambda m, x: F.avg_pool2d(m.f(x), 32), f=nn.Conv2d(3, 8, 1, bias=False)),
        (torch.randn(1, 3, 64, 64),),
    ),
    "wide mean": lambda: (
        Net(lambda m, x: m.f(x).mean(dim=(1, 2)), f=nn.Conv1d(8, 256, 1)),
        (torch.randn(1, 8, 400),),
    ),
    "wide pool": lambda: (
        Net(lambda m, x: F.adaptive_avg_pool2d(m.f(x), 1), f=nn.Conv2d(3, 8, 1, bias=False)),
        (torch.randn(1, 3, 48, 48),),
    ),
    "one channel last": lambda: (
        Net(lambda m, x: m.f(x).tanh(), f=nn.Conv2d(1, 4, 1)),
        channels_last(1, 1, 8, 8),
    ),
    "one pixel last": lambda: (
        Net(lambda m, x: m.f(x).tanh(), f=nn.Conv2d(6, 16, 1)),
        channels_last(2, 6, 1, 1),
    ),
    "indexed state write": lambda: (
        Net(indexed_write, memory=torch.zeros(2, 4), **pair(4)),
        (torch.randn(1, 4),),
    ),
    "running total": lambda: (
        Net(running_total, total=torch.ones(1, 16), **pair(16)),
        (torch.randn(1, 16),),
    ),
    "even kernel": lambda: (
        Net(lambda m, x: m.f(x).relu(), f=nn.Conv2d(4, 6, 2, padding="same")),
        (torch.randn(1, 4, 12, 12),),
    ),
    "even kernel 1d": lambda: (
        Net(lambda m, x: m.f(x).relu(), f=nn.Conv1d(4, 6, 4, padding="same")),
        (torch.randn(1, 4, 12),),
    ),
    "index from floats": lambda: (
        Net(
            lambda m, i: m.f(m.embed((i.float() * 0.5 + 3.0).long())),
            embed=nn.Embedding(900, 8),
            f=nn.Linear(8, 8),
        ),
        (torch.arange(0, 1700, 101)[None],),
    ),
}


def opened(case, where):
    """On one target, or with the first half of its ops on Ethos-U and the rest on XNNPACK."""
    project = hetq.open(case, "example", plan=plan("cpu" if where == "cut" else where))
    if where == "cut":
        names = [node.name for node in project.graph.ops]
        project.place("u85", nodes=names[: len(names) // 2])
    return project


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("where", ["cpu", "u85", "cut"])
@pytest.mark.parametrize("name", RIGHT)
def test_it_is_right(name, where):
    module, inputs = RIGHT[name]()
    with opened((module, inputs), where) as project:
        result = project.verify()
    assert result.ok, result.findings[0]
    assert result.accuracy.sqnr_db >= 25
    assert "backend-raised" not in kinds(result)
    if where == "cpu":
        run, fresh = on_runtime(result.pte), copy.deepcopy(module)
        assert min(sqnr(fresh(*inputs), run(*inputs)[0]) for _ in range(3)) >= 25
    elif where == "u85":
        assert result.delegates


def test_a_norm_of_outliers_leaves_an_npu_that_may_not_widen_and_is_offered_16_bits():
    x = torch.randn(8, 256).index_fill(1, torch.tensor(0), 60)
    with opened((Net(lambda m, x: m.norm(x), norm=nn.LayerNorm(256)), (x,)), "tosa") as project:
        finding = kinds(project.lower())["kept-in-float"]
        project.edit(finding.fixes[-1].plan)
        assert finding.nodes == ("layer_norm",)
        assert project.lower().nodes["layer_norm"].actual == "tosa16"


@pytest.mark.parametrize("where", ["cpu", "tosa"])
def test_a_residual_stream_with_one_huge_value_stays_in_float(where):
    spike = torch.zeros(16, 8)
    spike[0, 0] = 900
    module = Net(
        lambda m, x: m.decode(m.norm(m.encode(x) + m.spike)),
        norm=nn.LayerNorm(8),
        spike=spike,
        **pair(8),
    )
    with opened((module, (torch.randn(16, 8),)), where) as project:
        result = project.verify()
    assert result.accuracy.sqnr_db > 30
    assert (result.nodes["add"].qparams, result.nodes["linear"].qparams.dtype) == (None, "int8")


def test_a_linear_layer_written_as_addmm_runs_on_the_npu():
    module = Net(lambda m, x: torch.addmm(m.b, x, m.w), b=torch.randn(4), w=torch.randn(8, 4))
    with opened((module, (torch.randn(6, 8),)), "u85") as project:
        result = project.verify()
    assert (result.nodes["addmm"].actual, result.accuracy.sqnr_db > 30) == ("u85", True)


def test_a_half_precision_model_runs_unquantized():
    case = Net(lambda m, x: m.f(x).relu(), f=nn.Linear(8, 8)).half(), (torch.randn(4, 8).half(),)
    with opened(case, "cut") as project:
        result = project.verify()
    assert result.ok
    assert "not float32" in result.nodes["linear"].reason


def test_a_mask_that_the_calibration_data_never_uses_still_masks():
    module, (x, keep) = RIGHT["mask from an input"]()
    with hetq.open((module, (x, keep)), [(x, torch.ones_like(keep))], plan()) as project:
        run = on_runtime(project.verify().pte)
    assert sqnr(module(x, keep), run(x, keep)[0]) >= 25


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_an_even_kernel_is_delegated_on_the_u55():
    with opened(RIGHT["even kernel"](), "u55") as project:
        assert [(d.target, d.nodes) for d in project.lower().delegates] == [
            ("u55", ("conv2d", "relu"))
        ]


@pytest.mark.parametrize("where", ["cpu", "u85", "cut"])
@pytest.mark.parametrize("op", ["sort", "cumprod", "logcumsumexp"])
def test_an_op_without_a_kernel_fails_by_name_and_line_and_the_rest_shows(op, where, tmp_path):
    def forward(m, x):
        result = getattr(torch, op)(m.encode(x).sigmoid(), dim=1)
        return m.decode(result.values if op == "sort" else result)

    with opened((Net(forward, **pair(8)), (torch.randn(1, 8),)), where) as project:
        result = project.build(tmp_path / "model.pte")
    worst = result.findings[0]
    assert (worst.severity, worst.kind, worst.nodes) == ("error", "no-kernel", (op,))
    assert worst.source.startswith(("support.py:", "test_hard_models.py:"))
    assert worst.source in worst.message
    assert None not in (result.nodes["linear"].delegate, result.nodes["linear_1"].delegate)
    assert not (tmp_path / "model.pte").exists()


def test_a_linear_layer_with_huge_outputs_keeps_integer_weights_and_a_scale_for_each_row():
    """A few huge rows, as attention sinks make. One scale for all rows would erase the rest."""
    gain = torch.ones(32, 1)
    gain[0] = 400
    module = Net(
        lambda m, x: m.norm(m.wide(x * m.gain)),
        wide=nn.Linear(256, 256),
        norm=nn.LayerNorm(256),
        gain=gain,
    )
    with opened((module, (torch.randn(32, 256),)), "cpu") as project:
        project.place("float", ops=["mul"])
        result = project.verify()
    assert result.ok and result.accuracy.sqnr_db > 35
    assert len(result.pte) < 2 * 256 * 256 and result.nodes["linear"].qparams is None


@pytest.mark.parametrize("where", ["cpu", "plain"])
def test_a_convolution_takes_every_batch_size_in_its_range(where):
    """torch picks another convolution kernel from 16 up, which must not narrow the range."""
    module = Net(
        lambda m, x: m.f(m.conv(x).relu().flatten(1)), conv=nn.Conv2d(3, 4, 3), f=nn.Linear(16, 8)
    )
    shapes = (({0: torch.export.Dim("batch", min=2, max=64)},),)
    program = torch.export.export(module, (torch.randn(4, 3, 4, 4),), dynamic_shapes=shapes)
    with hetq.open(program, [(torch.randn(12, 3, 4, 4),)], plan(where)) as project:
        run = on_runtime(project.verify().pte)
    for batch in (torch.randn(size, 3, 4, 4) for size in (2, 15, 64)):
        assert sqnr(module(batch), run(batch)[0]) > 15
