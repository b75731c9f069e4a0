"""Grouping, layout, selection and folding, on graphs that are built by hand."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hetq.errors import InputError
from hetq.graph import selection
from hetq.graph.folding import adopt_qdq, fold_qdq
from hetq.graph.hierarchy import MAX_CHILDREN, Hierarchy
from hetq.graph.layout import Box
from hetq.graph.model import Graph, ModuleCall, Node, QParams, Tensor
from hetq.graph.outline import READABLE_ZOOM, Outline

ROOM = (1000, 500)


def op(name, *inputs, kind="op", operator="aten.relu.default", scope=(), **more):
    calls = tuple(ModuleCall(path, "Block") for path in scope)
    return Node(name, kind, operator, inputs, scope=calls, **more)


def blocks(count, *, modules=True, mask=False):
    """Residual blocks of `conv`, `act` and `add`, in one wrapper."""
    nodes, last = [op("x", kind="input"), op("mask", kind="input")], "x"
    for n in range(count):
        scope = ("net", f"net.{n}") if modules else ()
        nodes += [
            op(f"conv{n}", last, operator="aten.conv2d.default", scope=scope),
            op(f"act{n}", f"conv{n}", *["mask"] * mask, scope=scope),
            op(f"add{n}", f"act{n}", last, operator="aten.add.Tensor", scope=scope),
        ]
        last = f"add{n}"
    return Graph([*nodes, op("out", last, kind="output")])


def outline_of(graph):
    return Outline(Hierarchy(graph), lambda item: Box(120, 50 if item.children else 40))


@st.composite
def graphs(draw):
    nodes = [op("n0", kind="input")]
    for n in range(1, draw(st.integers(1, 24))):
        reads = draw(st.sets(st.integers(0, n - 1), max_size=3))
        scope = draw(st.sampled_from([(), ("a",), ("a",), ("a", "a.b"), ("a", "a.b"), ("c",)]))
        nodes.append(op(f"n{n}", *(f"n{read}" for read in reads), scope=scope))
    return Graph(nodes)


@settings(max_examples=60, deadline=None)
@given(graphs(), st.data())
def test_each_node_is_in_one_box_and_no_boxes_overlap(graph, data):
    outline = outline_of(graph)
    groups = [group.id for group in outline.hierarchy.groups]
    outline.show([id for id in groups if data.draw(st.booleans())], ROOM)
    placed = list(outline.placed())
    covered = sorted(index for item, _ in placed for index in range(item.start, item.end))
    assert covered == list(range(len(graph.nodes)))
    for (_, a), (_, b) in combinations(placed, 2):
        across = a.x + a.width <= b.x or b.x + b.width <= a.x
        assert across or a.y + a.height <= b.y or b.y + b.height <= a.y


def test_wires_run_to_the_real_op_across_group_borders():
    outline = outline_of(blocks(2))
    outline.show(["net.0#1", "net.1#1"])
    root = outline.frame(outline.hierarchy.root)
    for link, wire in zip(root.links, root.drawing.wires, strict=True):
        child = root.group.children[link.head]
        if child.children:
            inner, (left, top) = outline.frame(child), root.drawing.corners[link.head]
            pairs = zip(inner.links, inner.drawing.wires, strict=True)
            onward = {(left + w.start[0], top + w.start[1]) for k, w in pairs if k.tail < 0}
            assert onward == {wire.end}


def test_a_wrapper_is_dissolved_and_repeats_share_one_drawing():
    outline = outline_of(blocks(4))
    tree = outline.hierarchy
    assert [group.path for group in tree.groups] == ["net.0", "net.1", "net.2", "net.3"]
    assert tree.repeats["net.2#1"] == tree.groups
    assert len({id(outline.frame(group).drawing) for group in tree.groups}) == 1


def test_a_module_that_is_called_twice_makes_two_groups():
    scopes = [("m",), ("m",), (), ("m",), ("m",)]
    graph = Graph(op(f"n{n}", *[f"n{n - 1}"] * (n > 0), scope=s) for n, s in enumerate(scopes))
    assert [(group.start, group.end) for group in Hierarchy(graph).groups] == [(0, 2), (3, 5)]


def test_a_graph_without_modules_is_cut_between_its_blocks():
    tree = Hierarchy(blocks(2000, modules=False))
    assert all(len(item.children) <= MAX_CHILDREN for item in tree.items.values())
    assert all(len(tree.ports(group).entries) == 1 for group in tree.groups)


def test_a_tensor_that_everything_reads_is_wired_once():
    tree = Hierarchy(blocks(20, mask=True))
    mask = tree.index["mask"]
    assert [mask in tree.ports(group).entries for group in tree.groups] == [True] + [False] * 19
    assert [mask in tree.ports(group).stubs for group in tree.groups] == [False] + [True] * 19


def test_a_node_that_reads_everything_is_wired_to_the_nearest():
    chain = blocks(20).ops
    tree = Hierarchy(Graph([op("x"), *chain, op("all", *(node.name for node in chain))]))
    entries, _, stubs = tree.ports(tree.items["all"])
    assert [tree.nodes[index].name for index in entries] == ["act19", "add19"]
    assert len(stubs) == len(chain) - 2


def test_a_tangle_too_large_for_graphviz_is_still_drawn_apart():
    outline = outline_of(
        Graph(op(f"n{n}", *(f"n{n - back}" for back in (2, 3, 34) if back <= n)) for n in range(70))
    )
    outline.show([])
    rects = [rect for _, rect in outline.placed()]
    assert all(a.y != b.y or abs(a.x - b.x) >= a.width for a, b in combinations(rects, 2))


def test_the_overview_wraps_into_columns_and_opens_what_stays_readable():
    outline = outline_of(blocks(16))
    outline.show_overview(ROOM)
    _, _, width, height = outline.bounds()
    assert min(ROOM[0] / width, ROOM[1] / height) >= READABLE_ZOOM
    assert outline.open == {"net.0#1"}
    outline.show_overview((3000, 1500))
    assert len(outline.open) == 16


def test_opening_a_group_leaves_the_frames_of_others_alone():
    outline = outline_of(blocks(3))
    outline.show(["net.0#1"])
    before = list(outline.frames())
    outline.show(["net.0#1", "net.2#1"])
    assert [frame in list(outline.frames()) for frame in before] == [False, True]


@pytest.mark.parametrize(
    ("grow", "start", "grown"),
    [
        (selection.between, "act0 conv1", "act0 add0 conv1"),
        (selection.between, "x mask", "x mask"),
        (selection.upstream, "act0", "x conv0 act0"),
        (selection.downstream, "act2", "act2 add2 out"),
        (selection.same_op, "add1", "add0 add1 add2"),
        (selection.same_place, "conv1 add2", "conv0 conv1 conv2 add0 add1 add2"),
        (selection.enclosing, "act1", "conv1 act1 add1"),
    ],
)
def test_growing_a_selection(grow, start, grown):
    assert grow(Hierarchy(blocks(3)), set(start.split())) == set(grown.split())


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("CONV", "conv0 conv1"),
        ("op:add", "add0 add1"),
        ("module:net.1", "conv1 act1 add1"),
        ("name:/^a.*0$/", "act0 add0"),
        ("(", ""),
        (" ", ""),
    ],
)
def test_search(query, found):
    assert selection.search(blocks(2), query) == found.split()


def test_search_refuses_a_broken_or_endless_regex():
    with pytest.raises(InputError, match="Not a regular expression"):
        selection.search(blocks(1), "/(/")
    with pytest.raises(InputError, match="too long"):
        selection.search(Graph([op("a" * 80 + "!")]), "/^(a|aa)+$/")


def test_a_users_own_qdq_nodes_join_the_modules_that_they_serve():
    graph = Graph(
        [
            op("x", kind="input"),
            op("weight", kind="dequantize"),
            op("a", "x", scope=("first",)),
            op("q", "a", kind="quantize"),
            op("b", "q", "weight", scope=("second",)),
        ]
    )
    modules = [(node.name, node.module) for node in adopt_qdq(graph).ops]
    assert modules == [("a", "first"), ("q", "first"), ("weight", "second"), ("b", "second")]


def test_qdq_nodes_fold_inside_a_region_and_stay_on_its_boundary():
    int8, weight = QParams("int8", (0.5,), (0,), -128, 127), Tensor("w", "int8", (4,), 4)
    graph = Graph(
        [
            op("w_dq", kind="dequantize", weights=(weight,)),
            op("a1", "w_dq"),
            op("q1", "a1", kind="quantize", qparams=int8),
            op("dq1", "q1", kind="dequantize", qparams=int8),
            op("a2", "dq1"),
            op("q2", "a2", kind="quantize", qparams=int8),
            op("dq2", "q2", kind="dequantize", qparams=int8),
            op("b1", "dq2"),
        ]
    )
    folded = fold_qdq(graph, lambda maker, reader: maker.name[0] != reader.name[0]).nodes
    assert list(folded) == ["a1", "a2", "q2", "dq2", "b1"]
    assert (folded["a1"].qparams, folded["a1"].weights) == (int8, (weight,))
    assert folded["a2"].inputs == ("a1",)
