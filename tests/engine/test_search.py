"""The search, against plans that are really built."""

import itertools
import json
import math
import threading

import pytest
import torch
from support import TARGETS, Counting, Net, cnn, on_runtime, samples, sqnr, transformer
from torch import nn

import hetq
from hetq.plan import parse_plan
from hetq.plan.rules import requested_targets

CPU = {"targets": {name: TARGETS[name] for name in ("cpu", "float")}, "default": "cpu"}
FIGURED = {
    "targets": {
        "npu": TARGETS["tosa"] | {"speed": {"gmacs_per_s": 20, "call_us": 12}},
        "cpu": TARGETS["cpu"] | {"speed": {"gmacs_per_s": 5, "call_us": 1}},
        "float": TARGETS["float"],
    },
    "default": "cpu",
    "device": {"cpu": {"gmacs_per_s": 1, "gb_per_s": 4}, "transfers": {"gb_per_s": 1}},
}
TWO = FIGURED | {"targets": {name: FIGURED["targets"][name] for name in ("cpu", "float")}}


def layered(*widths, skip=False):
    """Each layer loses a different amount to quantizing."""
    layers = [nn.Linear(a, b) for a, b in itertools.pairwise(widths)]
    for number, layer in enumerate(layers):
        layer.weight.data[0] *= 1 + 3 * (number % 3)

    def forward(m, x):
        first = x = m.layers[0](x)
        for layer in m.layers[1:-1]:
            x = layer(x)
        return m.layers[-1](x + first if skip else x)

    blocks = nn.ModuleList(nn.Sequential(layer, nn.ReLU()) for layer in layers)
    return Net(forward, layers=blocks), (torch.randn(16, widths[0]),)


def opened(made, plan, count=6, **options):
    module, example = made
    program = torch.export.export(module, example)
    return hetq.open(program, samples(example, count), plan, **options)


@pytest.mark.parametrize(
    ("widths", "skip", "plan"),
    [((32, 128, 64, 16), False, FIGURED), ((16, 64, 128, 64, 32), True, TWO)],
)
@pytest.mark.extras
def test_it_is_within_5_percent_of_an_exhaustive_search(widths, skip, plan):
    with opened(layered(*widths, skip=skip), plan) as project:
        blocks, table = project.sensitivity().blocks, []
        assert len(blocks) == len(widths) - 1
        for targets in itertools.product(plan["targets"], repeat=len(blocks)):
            rules = [{"target": t, "nodes": b.nodes} for t, b in zip(targets, blocks, strict=True)]
            each = plan | {"rules": rules}
            table.append((project.try_plan(each).accuracy.sqnr_db, project.costs(each).device))
        lowest, optima = int(min(db for db, _ in table)), set()
        for floor in range(lowest, lowest + 12, 3):
            found = project.auto(min_sqnr_db=floor)
            optima.add(best := min(cost.seconds for db, cost in table if db >= floor))
            assert found.met and found.result.accuracy.sqnr_db >= floor
            assert found.costs.device.seconds <= 1.05 * best
    assert len(optima) > 2


def test_the_plan_is_short_and_meets_the_floor_on_the_runtime_and_on_unseen_samples():
    module, example = made = cnn()
    data = samples(example, 12)
    with hetq.open(torch.export.export(*made), data, TWO) as project:
        floor = project.verify().accuracy.sqnr_db + 3
        found = project.auto(min_sqnr_db=floor)
        assert project.plan.rules == ()
        project.edit(parse_plan(found.plan.to_json(), "the plan"))
        result = project.verify()
    run = on_runtime(result.pte)
    wanted, got = (
        torch.cat(x) for x in zip(*((module(*s), run(*s)[0]) for s in data), strict=True)
    )
    assert sqnr(wanted, got) >= floor
    assert found.held_out.samples == 6 and found.held_out.sqnr_db >= floor
    assert {node.actual for node in result.nodes.values()} == {"cpu", "float"}
    assert len(found.plan.rules) <= 4 and found.plan.require.min_sqnr_db == floor
    [chosen] = (each for each in found.candidates if each.plan == found.plan)
    assert chosen.verified and chosen.evidence == "runtime"
    assert any(not each.meets for each in found.candidates)
    json.dumps(found.to_dict(), allow_nan=False)


def test_the_heat_map_is_what_building_each_block_alone_gives():
    with opened(layered(32, 128, 64, 16), CPU | {"default": "float"}, count=4) as project:
        found = project.sensitivity()
        assert [block.name for block in found.blocks] == [f"layers.{n}.0" for n in range(3)]
        assert found.sqnr_db["float"] == (math.inf,) * 3
        for block, db in zip(found.blocks, found.sqnr_db["cpu"], strict=True):
            rules = [{"target": "cpu", "nodes": block.nodes}]
            built = project.try_plan(CPU | {"default": "float", "rules": rules})
            assert db == pytest.approx(built.accuracy.sqnr_db, abs=0.5)


def test_repeated_blocks_are_lowered_once_but_judged_each():
    counting = Counting()
    with opened(layered(24, 24, 24, 24, 24), CPU, executor=counting) as project:
        found = project.sensitivity()
    assert len(counting.lowered) == 2 and len(set(found.sqnr_db["cpu"])) == 4


def test_the_users_rules_are_kept_and_an_earlier_searchs_are_not():
    with opened(layered(32, 128, 64, 16), TWO) as project:
        project.edit(project.auto(min_sqnr_db=100).plan)
        assert set(requested_targets(project.plan, project.graph).values()) == {"float"}
        project.place("float", modules=["layers.1"])
        found = project.auto(min_sqnr_db=15)
        assert found.plan.rules == project.plan.rules[-1:]
        assert found.sensitivity.sqnr_db["cpu"][1] is None
        assert project.auto(min_sqnr_db=15, keep_rules=False).plan.rules == ()


def test_a_floor_that_cannot_be_met_gives_the_nearest():
    with opened(layered(32, 128, 64, 16), TWO) as project:
        project.place("cpu", modules=["layers.1"])
        found = project.auto(min_sqnr_db=90)
    assert not found.met and not found.result.ok and found.result.pte is None
    assert [found.result.nodes[f"linear{n}"].actual for n in ("", "_1", "_2")] == [
        "float",
        "cpu",
        "float",
    ]


def test_limits_on_size_and_delegates_hold():
    with opened(layered(16, 256, 128, 256, 32), TWO) as project:
        floor = project.verify().accuracy.sqnr_db + 2
        free = project.auto(min_sqnr_db=floor).result
        assert len(free.delegates) > 1
        one = project.auto(min_sqnr_db=floor, max_delegates=1)
        assert one.met and len(one.result.delegates) == 1
        assert not project.auto(min_sqnr_db=floor, max_delegates=1, max_pte_bytes=200_000).met
        slow = {"cpu": TWO["targets"]["cpu"] | {"speed": {"gmacs_per_s": 0.1}}}
        project.edit(TWO | {"targets": TWO["targets"] | slow})
        small = project.auto(min_sqnr_db=15, max_pte_bytes=250_000)
    assert small.met and 130_000 < len(small.result.pte) <= 250_000


def test_clocks_that_cannot_be_compared_are_named_and_sram_is_limited():
    plan = {"targets": {n: TARGETS[n] for n in ("u85", "float")}, "default": "float"}
    wide = (
        Net(lambda m, x: m.b(m.a(x).mean((2, 3))), a=nn.Conv2d(3, 32, 3), b=nn.Linear(32, 32)),
        (torch.rand(1, 3, 40, 40),),
    )
    with opened(wide, plan, count=2) as project:
        found = project.auto(min_sqnr_db=15)
        assert found.result.nodes["conv2d"].actual == "u85"
        assert "cannot be weighed" in found.notes[0]
        limited = project.auto(min_sqnr_db=15, max_sram_bytes=10_000)
        assert limited.met and limited.result.nodes["conv2d"].actual == "float"
        strict = found.plan.to_dict() | {"require": {"max_sram_bytes": 10_000}}
        assert project.try_plan(strict).findings[0].kind == "too-much-sram"


def test_a_floor_on_top_1():
    with hetq.open("demo:digits", plan=TWO) as project:
        found = project.auto(max_top1_drop=1)
    assert found.met and found.held_out.top1_drop <= 1
    with opened(cnn(), TWO) as project:
        with pytest.raises(hetq.InputError, match="labels"):
            project.auto(max_top1_drop=1)
        assert (
            project.try_plan(TWO | {"require": {"max_top1_drop": 1}}).findings[0].kind
            == "no-labels"
        )


def test_it_repeats_from_its_seed_and_stored_timings(cold_cache, tmp_path):
    made, file, plans = layered(32, 128, 64, 16), tmp_path / "timings.json", []
    data = samples(made[1], 8)
    for _ in range(2):
        cold_cache()
        with hetq.open(torch.export.export(*made), data, CPU) as project:
            found = project.auto(min_sqnr_db=36, seed=3, timings=file)
        plans.append((found.plan, found.candidates))
    assert plans[0] == plans[1] and found.costs.host.complete


def test_it_can_be_cancelled_or_run_out_of_time(cold_cache):
    stop = threading.Event()
    with opened(transformer(), CPU) as project:
        with pytest.raises(hetq.Superseded):
            project.auto(
                min_sqnr_db=20, stop=stop, progress=lambda p: p.stage == "surveying" and stop.set()
            )
        late = project.auto(min_sqnr_db=20, seconds=1e-3)
    assert late.plan.rules == () and late.result.accuracy and "Time ran out" in late.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a floor"),
        ({"min_sqnr": 20}, "Did you mean 'min_sqnr_db'"),
        ({"min_sqnr_db": float("nan")}, "finite"),
        ({"min_sqnr_db": 20, "timings": __file__}, "not a file of timings"),
    ],
)
def test_bad_goals_are_refused(options, message):
    with opened(cnn(), CPU) as project, pytest.raises(hetq.InputError, match=message):
        project.auto(**options)


def test_a_dynamic_size_may_cross_a_cut():
    layers = {"a": nn.Linear(8, 16), "b": nn.Linear(16, 16), "c": nn.Linear(8, 4)}
    module = Net(lambda m, x: m.c(m.b(m.a(x).relu()).view(x.size(0), 2, 8)), **layers)
    shapes = (({0: torch.export.Dim("batch", max=8)},),)
    program = torch.export.export(module, (torch.randn(2, 8),), dynamic_shapes=shapes)
    with hetq.open(program, [(torch.randn(n, 8),) for n in (3, 2, 5)], CPU) as project:
        assert project.auto(min_sqnr_db=25).met
        project.place_selection("float", ["linear_1", "view", "linear_2"])
        assert project.costs().host.complete


def test_integer_inputs_and_outputs_stay_integers():
    slow = {"cpu": TWO["targets"]["cpu"] | {"speed": {"gmacs_per_s": 0.1}}}
    plan = TWO | {"targets": TWO["targets"] | slow, "quantized_io": True}
    with opened(layered(32, 128, 64, 16), plan) as project:
        ends, found = project.verify().quantized_io, project.auto(min_sqnr_db=15)
    assert len(ends) == 2 and found.result.quantized_io.keys() == ends.keys()
    assert found.result.nodes["linear_1"].actual == "float"


def test_no_candidate_meets_a_limit_that_none_can():
    with opened(layered(32, 128, 64, 16), TWO) as project:
        found = project.auto(min_sqnr_db=15, max_delegates=0)
    assert found.candidates and not any(each.meets for each in found.candidates)
