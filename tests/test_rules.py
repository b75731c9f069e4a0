import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetq.backends.registry import STARTER_PLAN
from hetq.errors import InputError
from hetq.graph.model import Graph, ModuleCall, Node
from hetq.plan import Rule, parse_plan
from hetq.plan.rules import matches, requested_targets, with_selection
from hetq.plan.wording import with_placement


def op(name, kind, *paths):
    return Node(name, "op", f"aten.{kind}.default", scope=tuple(ModuleCall(p, "M") for p in paths))


GRAPH = Graph(
    [
        op("conv", "conv2d", "layer1.0", "layer1.0.conv"),
        op("relu", "relu_", "layer1.0", "layer1.0.relu"),
        op("conv_1", "conv2d", "layer1.1", "layer1.1.conv"),
        op("relu_1", "relu_", "layer1.1"),
        op("conv_2", "conv2d", "layer10"),
        op("odd", "linear", "heads[0]"),
        op("add", "add"),
    ]
)


@pytest.mark.parametrize(
    ("selectors", "selected"),
    [
        ({"modules": ["layer1"]}, {"conv", "relu", "conv_1", "relu_1"}),
        ({"modules": ["layer1.*.conv"]}, {"conv", "conv_1"}),
        ({"modules": ["heads[0]"]}, {"odd"}),
        ({"modules": ["*"]}, set(GRAPH.nodes)),
        ({"modules": ["*"], "auto": True}, GRAPH.nodes.keys() - {"add"}),
        ({"ops": ["relu"]}, {"relu", "relu_1"}),
        ({"ops": ["aten.conv2d"], "modules": ["layer1"]}, {"conv", "conv_1"}),
    ],
)
def test_what_a_rule_selects(selectors, selected):
    assert matches(Rule(target="cpu", **selectors), GRAPH) == selected


def test_a_rule_that_selects_nothing_is_an_error():
    with pytest.raises(InputError, match="at once"):
        matches(Rule(target="cpu", ops=["add"], modules=["layer1"]), GRAPH)


def test_whole_modules_become_a_module_rule():
    placed = with_selection(
        STARTER_PLAN, GRAPH, "npu_a", ["conv", "relu", "conv_1", "relu_1", "add"]
    )
    assert placed.to_dict()["rules"] == [
        {"target": "npu_a", "modules": ["layer1"]},
        {"target": "npu_a", "nodes": ["add"]},
    ]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(list(STARTER_PLAN.targets)),
            st.sets(st.sampled_from(list(GRAPH.nodes)), min_size=1),
        )
    )
)
def test_the_last_placement_of_each_op_wins_and_survives_saving(placements):
    plan, expected = STARTER_PLAN, dict.fromkeys(GRAPH.nodes, STARTER_PLAN.default)
    for target, selection in placements:
        plan = with_selection(plan, GRAPH, target, selection)
        expected |= dict.fromkeys(selection, target)
    assert parse_plan(plan.to_json()) == plan
    assert requested_targets(plan, GRAPH) == expected


@given(st.lists(st.sampled_from(list(STARTER_PLAN.targets)), min_size=7, max_size=7), st.booleans())
def test_a_placement_is_worded_exactly_and_keeps_the_users_rules_last(targets, pinned):
    wanted = dict(zip(GRAPH.nodes, targets, strict=True))
    kept = [Rule(target="npu_b", ops=("relu",))] * pinned
    free = {name: target for name, target in wanted.items() if not (pinned and "relu" in name)}
    plan = parse_plan(with_placement(STARTER_PLAN, GRAPH, free, kept).to_json())
    assert requested_targets(plan, GRAPH) == dict.fromkeys(wanted, "npu_b") | free
    assert [rule for rule in plan.rules if not rule.auto] == kept


def test_a_placement_is_worded_by_whole_modules_and_their_exceptions():
    wanted = dict.fromkeys(GRAPH.nodes, "cpu") | dict.fromkeys(GRAPH.modules["layer1"], "npu_a")
    rules = with_placement(STARTER_PLAN, GRAPH, wanted | {"conv": "cpu_float"}, []).rules
    assert [(rule.target, rule.modules, rule.nodes) for rule in rules] == [
        ("npu_a", ("layer1",), ()),
        ("cpu_float", ("layer1.0.conv",), ()),
    ]
