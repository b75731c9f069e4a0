"""A program passes only if each output does its job, by eager PyTorch and the runtime."""

import json
import math
from statistics import median

import pytest
import torch
from support import Net, kinds, on_runtime, plan, sqnr
from torch import nn
from torch.export import Dim

import hetq
from hetq.analysis.verify.floors import shortfalls
from hetq.analysis.verify.tally import Tally
from hetq.plan import Require
from hetq.results.accuracy import Accuracy, Extreme, OutputAccuracy
from hetq.run.sqnr import Divergence


def verified(net, data, the_plan=None, shapes=None, require=None, **options):
    model = (net, data[0], ((shapes,),)) if shapes else (net, data[0])
    the_plan = (the_plan or plan()) | ({"require": require} if require else {})
    with hetq.open(model, data, the_plan, **options) as project:
        return project.verify()


def noise(*shape, count=16):
    return [(torch.randn(shape),) for _ in range(count)]


def side_by_side(net, result, data, position=0):
    run, wanted = on_runtime(result.pte), [net(*sample) for sample in data]
    wanted = [each[position] if isinstance(each, tuple) else each for each in wanted]
    return torch.cat(wanted), torch.cat([run(*sample)[position] for sample in data])


def errors(result):
    return {f.kind: f for f in result.findings if f.severity == "error"}


def near_ties(classes, offset=25.0):
    head = nn.Linear(12, classes)
    head.weight.data *= 0.1
    head.bias.data.fill_(offset)
    return head


JOINS = {
    "by channel": (lambda big, small: torch.cat([big, small], 1), lambda y: y[:, 4:]),
    "then moved": (
        lambda big, small: torch.cat([small, big], 1).flatten(2).transpose(1, 2),
        lambda y: y[..., :4],
    ),
    "stacked": (lambda big, small: torch.stack([big, small], -1), lambda y: y[..., 1]),
}


@pytest.mark.parametrize("name", JOINS)
def test_a_detectors_scores_survive_beside_its_boxes(name):
    join, scores = JOINS[name]
    net = Net(
        lambda m, x: join(m.where(x).sigmoid() * 512.0, m.what(x).sigmoid()),
        where=nn.Conv2d(2, 4, 1),
        what=nn.Conv2d(2, 4, 1),
    )
    result = verified(net, data := noise(1, 2, 5, 5))
    assert sqnr(*map(scores, side_by_side(net, result, data))) > 25
    assert "very different ranges" in kinds(result)["kept-in-float"].message


def test_a_slice_that_shares_a_scale_with_far_larger_ones_is_refused():
    head = nn.Linear(12, 5, bias=False)
    head.weight.data[3] *= 1e-3
    result = verified(Net(lambda m, x: m.head(x), head=head), noise(4, 12))
    assert result.accuracy.sqnr_db > 30
    assert result.pte is None
    assert "axis 1 of the output, nothing is left of the values at 3:" in result.findings[0].message


def test_logits_that_are_near_zero_by_chance_are_not_lost_slices():
    head = nn.Linear(12, 600)
    head.weight.data *= 0.005
    head.bias.data.normal_()
    net = Net(lambda m, x: m.head(x), head=head)
    wanted, got = side_by_side(net, verified(net, data := noise(1, 12)), data)
    assert min(map(sqnr, wanted.T, got.T)) < 3


def test_probabilities_that_round_to_zero_are_not_a_lost_slice():
    head = nn.Linear(12, 6)
    head.bias.data[0] = -9
    net = Net(lambda m, x: m.head(x).softmax(-1), head=head)
    assert verified(net, noise(4, 12), plan("u85")).ok


DECISIONS = {
    "argmax beside scores": (lambda m, x: (y := m.head(x), y.argmax(1)), 1),
    "argmin alone": (lambda m, x: m.head(x).argmin(-1), 0),
    "the index of max": (lambda m, x: tuple(m.head(x).max(1)), 1),
    "a threshold": (lambda m, x: m.head(x) > 25.0, 0),
    "a bin": (lambda m, x: (m.head(x) * 20.0).long(), 0),
}


@pytest.mark.parametrize("name", DECISIONS)
def test_an_index_that_8_bits_would_ruin_is_taken_from_floats(name):
    function, position = DECISIONS[name]
    net = Net(function, head=near_ties(7))
    result = verified(net, data := noise(8, 12))
    wanted, got = side_by_side(net, result, data, position)
    assert (wanted == got).float().mean() > 0.97


def test_close_scores_keep_their_top_1():
    net = Net(lambda m, x: m.head(x), head=near_ties(20, offset=-40))
    wanted, got = side_by_side(net, result := verified(net, data := noise(8, 12)), data)
    assert (wanted.argmax(1) == got.argmax(1)).float().mean() == result.accuracy.top1_agreement == 1


@pytest.mark.parametrize("end", [lambda y: y.argmax(1), lambda y: y])
def test_classes_that_an_earlier_layer_scrambles_are_refused(end):
    """The head is exact, so no guard sees a hazard: its input has lost all that told them apart."""
    head = nn.Linear(7, 7, bias=False)
    head.weight.data = torch.eye(7)
    net = Net(lambda m, x: end(m.b(m.a(x))), a=near_ties(7, offset=60), b=head)
    data = noise(8, 12)
    refused = verified(net, data, plan("float", cpu=["a"]))
    assert refused.pte is None
    assert "low-agreement" in errors(refused)
    allowed = verified(net, data, plan("float", cpu=["a"]), require={"min_agreement": 0.05})
    wanted, got = (y if y.dim() == 1 else y.argmax(1) for y in side_by_side(net, allowed, data))
    share = (wanted == got).float().mean().item()
    assert share < 0.6
    assert allowed.accuracy.outputs[0].agreement == pytest.approx(share)


def test_an_8_bit_image_is_judged_as_magnitudes():
    net = Net(lambda m, x: (m.a(x).sigmoid() * 255.0).to(torch.uint8), a=nn.Conv2d(3, 3, 1))
    result = verified(net, noise(1, 3, 6, 6))
    assert result.ok
    assert result.accuracy.outputs[0].kind == "values"


@pytest.mark.parametrize("loud", [0, 9])
def test_one_loud_sample_cannot_hide_the_rest(loud):
    net, data = Net(lambda m, x: m.a(x), a=nn.Conv1d(3, 4, 1, bias=False)), noise(1, 3, 9, count=10)
    data[loud] = (data[loud][0] * 3000,)
    result = verified(net, data)
    assert result.accuracy.sqnr_db > 30
    assert "far larger than the rest" in errors(result)["low-accuracy"].message


def test_a_floor_of_the_users_own_replaces_hetqs_downwards_too():
    net, data = Net(lambda m, x: m.a(x), a=nn.Linear(8, 8, bias=False)), noise(4, 8)
    wide = [(x * 80,) for (x,) in data]
    refused, allowed = (
        verified(net, wide, require=require, eval_data=data) for require in ({}, {"min_sqnr_db": 1})
    )
    assert not refused.ok
    assert 1 < sqnr(*side_by_side(net, allowed, data)) < 10


@pytest.mark.parametrize("target", ["cpu", "float"])
def test_a_weight_that_is_not_finite_is_named_whatever_the_floor(target):
    net = Net(lambda m, x: m.b(m.a(x)), a=nn.Linear(6, 6), b=nn.Linear(6, 6))
    net.b.bias.data[2] = math.nan
    result = verified(net, noise(2, 6, count=3), plan(target), require={"min_sqnr_db": -500})
    assert result.pte is None
    assert errors(result)["not-finite"].nodes == ("linear_1",)
    assert "b.bias" in errors(result)["not-finite"].message


def test_a_new_infinity_never_passes():
    net = Net(lambda m, x: m.a(x).abs().log(), a=nn.Linear(8, 64))
    result = verified(net, noise(8, 8), require={"min_sqnr_db": -500})
    assert all(net(*sample).isfinite().all() for sample in noise(8, 8))
    assert "new infinity" in errors(result)["not-finite"].message


def test_an_exact_result_says_so():
    result = verified(Net(lambda m, x: x.relu()), noise(3, 4, count=2), plan("plain"))
    accuracy = json.loads(json.dumps(result.to_dict(), allow_nan=False))["accuracy"]
    assert (accuracy["exact"], accuracy["sqnr_db"]) == (True, None)
    assert (result.accuracy.headline, result.accuracy.sqnr_db) == ("exact", math.inf)


GROWING = {
    "a sum": lambda m, x: m.b(m.a(x).abs().sum(1)),
    "a product": lambda m, x: m.b((y := m.a(x)).transpose(1, 2) @ y),
}


@pytest.mark.parametrize("name", GROWING)
def test_what_grows_with_a_dynamic_size_is_right_at_every_size(name):
    net = Net(GROWING[name], a=nn.Linear(6, 6), b=nn.Linear(6, 3))
    result = verified(net, noise(1, 5, 6), shapes={1: Dim("n", min=2, max=90)})
    for length in (2, 5, 37, 90):
        assert sqnr(*side_by_side(net, result, noise(1, length, 6, count=4))) > 25
    assert [extreme.name for extreme in result.accuracy.extremes] == [
        "at the smallest size, inputs_0 [1, 2, 6]",
        "at the largest size, inputs_0 [1, 90, 6]",
    ]


def test_a_size_too_large_to_try_is_reported(monkeypatch):
    monkeypatch.setattr("hetq.calibrate.samples._MOST_BYTES", 10_000)
    net = Net(lambda m, x: m.a(x), a=nn.Linear(6, 3))
    result = verified(net, noise(2, 6, count=2), shapes={0: Dim("n", min=2, max=3000)})
    assert "[3000, 6]" in kinds(result)["size-not-checked"].message
    assert result.accuracy.extremes[0].name == "at a large size, inputs_0 [375, 6]"


def test_a_dynamic_size_needs_a_maximum():
    net = Net(lambda m, x: m.a(x), a=nn.Linear(6, 3))
    result = verified(net, noise(2, 5, 6, count=2), shapes={1: Dim.DYNAMIC})
    assert "Axis 1 of the input" in errors(result)["unbounded-size"].message
    assert "max=" in errors(result)["unbounded-size"].message


@pytest.mark.parametrize("keep", [0.995, 1.0])
def test_state_that_builds_up_is_right_through_a_long_run(keep):
    def leaky(m, x):
        m.total.copy_(m.total * keep + m.a(x).abs() * 0.02)
        return m.b(m.total)

    net = Net(leaky, a=nn.Linear(6, 6), b=nn.Linear(6, 4, bias=False), total=torch.zeros(1, 6))
    result = verified(net, noise(1, 6, count=8))
    run = on_runtime(result.pte)
    with torch.no_grad():
        each = [sqnr(net(x), run(x)[-1]) for (x,) in noise(1, 6, count=400)]
    assert min(each) > 20
    assert median(each[-50:]) > 25
    assert "calls" in result.accuracy.extremes[0].name


def test_a_cache_that_fills_up_ends_the_long_run():
    def remember(m, x):
        m.seen.index_copy_(0, m.next, m.a(x))
        m.next.add_(1)
        return m.seen.sum(0)

    parts = {"seen": torch.zeros(12, 4), "next": torch.zeros(1, dtype=torch.long)}
    result = verified(Net(remember, a=nn.Linear(4, 4), **parts), noise(1, 4, count=4))
    assert result.ok
    assert [extreme.name for extreme in result.accuracy.extremes] == ["after 10 calls"]


def test_the_users_metric_is_reported_and_can_be_required():
    def error(outputs, reference):
        return (torch.cat(outputs) - torch.cat(reference)).abs().max().item()

    error.higher_is_better = False
    net, data = Net(lambda m, x: m.a(x), a=nn.Linear(8, 4)), noise(3, 8, count=6)
    passed = verified(net, data, require={"max_metric_drop": 0.5}, metric=error)
    wanted, got = side_by_side(net, passed, data)
    measured = (wanted - got).abs().max().item()
    assert passed.to_dict()["accuracy"]["metric"] == {
        "name": "error",
        "value": pytest.approx(measured),
        "float_value": 0,
        "higher_is_better": False,
    }
    strict = {"max_metric_drop": measured / 2}
    assert "metric-drop" in errors(verified(net, data, require=strict, metric=error))
    assert "no-metric" in errors(verified(net, data, require=strict))
    del error.higher_is_better
    assert "metric-drop" in errors(verified(net, data, require=strict, metric=error))


@pytest.mark.parametrize(
    ("metric", "says"),
    [
        (lambda outputs, truth: 1, "may also take labels"),
        (lambda outputs, labels: 1, "the data has none"),
        (lambda outputs: 1 / 0, "ZeroDivisionError at test_verdicts.py"),
        ("metrics.py", "FILE.py:FUNCTION"),
    ],
)
def test_a_metric_that_cannot_be_used_is_an_input_error(metric, says):
    with pytest.raises(hetq.InputError, match=says):
        verified(Net(lambda m, x: x.relu()), noise(2, 2, count=1), plan("plain"), metric=metric)


def test_without_data_no_statically_quantized_program_is_written(tmp_path):
    model, file = (
        (Net(lambda m, x: m.a(x), a=nn.Linear(8, 4)), (torch.zeros(2, 8),)),
        tmp_path / "m",
    )
    with hetq.open(model, None, plan()) as project:
        explored = project.verify()
        assert (explored.ok, explored.pte) == (True, None)
        assert errors(project.build(file)).keys() == {"no-data"}
        assert not file.exists()
        with pytest.raises(hetq.HetqError, match="--data example"):
            project.export("script")
        project.edit(plan("dynamic"))
        assert project.build(file).ok
        project.undo()
        project.set_data("example")
        assert project.build(file).pte == file.read_bytes()


@pytest.mark.parametrize(("least", "fails"), [(None, True), (0.99, True), (0.1, False)])
def test_labels_that_are_wrong_at_an_extreme_fail_unless_the_floor_is_lowered(least, fails):
    right, wrong = (OutputAccuracy(0, "labels", agreement=n, compared=50) for n in (1, 0.2))
    accuracy = Accuracy("runtime", 4, False, (right,), (Extreme("at the end", (wrong,)),))
    assert bool(shortfalls(accuracy, Require(min_agreement=least))) == fails


@pytest.mark.parametrize("order", [1, -1])
def test_a_delegate_that_is_wrong_on_one_share_of_the_samples_is_wrong(order):
    shares = [Divergence(3.0, wrong=True), Divergence(30.0, wrong=False)][::order]
    assert Tally.sum([Tally(miscompiled={"call": each}) for each in shares]).failed
