import itertools

import networkx as nx
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Net, on_runtime, plan
from torch import nn

import hetq
from hetq.partition.bisect import narrow
from hetq.partition.regions import cut


@st.composite
def labelled_graphs(draw, most=30):
    count = draw(st.integers(1, most))
    reads = {
        f"n{i}": [f"n{j}" for j in sorted(draw(st.sets(st.integers(0, i - 1), max_size=3)))]
        if i
        else []
        for i in range(count)
    }
    return reads, {name: draw(st.sampled_from("abc")) for name in reads}


def quotient(reads, groups):
    home = {name: index for index, group in enumerate(groups) for name in group}
    edges = ((home[source], home[name]) for name in reads for source in reads[name])
    return nx.DiGraph(edge for edge in edges if edge[0] != edge[1])


@given(labelled_graphs())
@settings(max_examples=300)
def test_regions_cover_each_op_once_in_running_order_and_are_maximal(graph):
    reads, labels = graph
    regions = cut(reads, labels)
    groups = [ops for _, ops in regions]
    assert sorted(itertools.chain(*groups)) == sorted(reads)
    assert all(labels[name] == label for label, ops in regions for name in ops)
    assert all(source < user for source, user in quotient(reads, groups).edges)
    for one, other in itertools.combinations(regions, 2):
        if one[0] == other[0]:
            merged = [one[1] + other[1], *(g for g in groups if g not in (one[1], other[1]))]
            assert not nx.is_directed_acyclic_graph(quotient(reads, merged))


OPS = [
    lambda m, a, b: m.shared(a),
    lambda m, a, b: a + b,
    lambda m, a, b: a * b.sigmoid(),
    lambda m, a, b: (a - b).relu_(),
    lambda m, a, b: a.t().contiguous().view(4, 4),
    lambda m, a, b: a @ b.t().tanh(),
    lambda m, a, b: torch.cat([a.chunk(2)[1], b[:2]]),
    lambda m, a, b: a.max(1, keepdim=True).values - b,
]


@given(st.data())
@settings(max_examples=12)
def test_any_placement_of_any_graph_links_to_the_same_float_program(data):
    recipe = data.draw(
        st.lists(
            st.tuples(st.sampled_from(OPS), st.integers(0, 3), st.integers(0, 3)),
            min_size=2,
            max_size=7,
        )
    )

    def forward(module, *values):
        for op, first, second in recipe:
            values = (
                op(module, values[first % len(values)], values[second % len(values)]),
                *values,
            )
        return values[:2]

    module, inputs = Net(forward, shared=nn.Linear(4, 4)), (torch.randn(4, 4), torch.randn(4, 4))
    targets = {**plan()["targets"], "float2": {"backend": "xnnpack", "quantization": "none"}}
    with hetq.open((module, inputs), plan={"targets": targets, "default": "float"}) as project:
        for node in project.graph.ops:
            project.place(
                data.draw(st.sampled_from(["float", "float2", "plain"])), nodes=[node.name]
            )
        result = project.verify()
        assert list(result.nodes) == [node.name for node in project.graph.ops]
    delegated = [name for delegate in result.delegates for name in delegate.nodes]
    assert len(delegated) == len(set(delegated))
    assert all(node.reason for node in result.nodes.values() if node.actual != node.requested)
    assert result.ok, result.findings[0]
    torch.testing.assert_close(
        on_runtime(result.pte)(*inputs), list(module(*inputs)), atol=1e-4, rtol=1e-4
    )


@given(st.integers(1, 60), st.data())
def test_narrowing_finds_exactly_the_run_that_fails(count, data):
    units = tuple(map(str, range(count)))
    start = data.draw(st.integers(0, count - 1))
    guilty = units[start : start + data.draw(st.integers(1, 5))]
    assert narrow(units, lambda runs: [set(guilty) <= set(run) for run in runs]) == guilty
