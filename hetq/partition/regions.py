"""Cutting a graph into regions: maximal sets of ops with one label that can run in some order."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

Label = TypeVar("Label", bound=Hashable)


def cut(
    reads: Mapping[str, Sequence[str]], labels: Mapping[str, Label]
) -> list[tuple[Label, tuple[str, ...]]]:
    """The regions in running order, each with its ops in the graph's order.

    `reads` gives each op's distinct producers, and lists producers first. No two of the regions
    with one label could be merged without a cycle.
    """
    rank = {name: index for index, name in enumerate(reads)}
    groups = _merge(_schedule(reads, labels, rank), reads, labels)
    return [(labels[group[0]], tuple(sorted(group, key=rank.__getitem__))) for group in groups]


def _schedule(
    reads: Mapping[str, Sequence[str]], labels: Mapping[str, Label], rank: Mapping[str, int]
) -> list[list[str]]:
    """Stays on one label for as long as any of its ops is ready."""
    users = defaultdict(list)
    waiting = {name: len(sources) for name, sources in reads.items()}
    ready: dict[Label, list[str]] = defaultdict(list)
    for name, sources in reads.items():
        for source in sources:
            users[source].append(name)
        if not sources:
            ready[labels[name]].append(name)
    groups = []
    while ready:
        label = min(ready, key=lambda label: min(map(rank.__getitem__, ready[label])))
        group = ready[label]
        for name in group:  # grows as its ops become ready
            for user in users[name]:
                waiting[user] -= 1
                if not waiting[user]:
                    ready[labels[user]].append(user)
        groups.append(ready.pop(label))
    return groups


def _merge(
    groups: list[list[str]], reads: Mapping[str, Sequence[str]], labels: Mapping[str, Label]
) -> list[list[str]]:
    """Joins groups of one label that no path through a third group separates."""
    while True:
        home = {name: index for index, group in enumerate(groups) for name in group}
        # Bit i of `above[j]`: group i feeds group j. Of `apart`: it does so through a third.
        above: list[int] = []
        earlier: dict[Label, int] = defaultdict(int)
        for late, group in enumerate(groups):
            parents = {home[source] for name in group for source in reads[name]} - {late}
            apart = 0
            for parent in parents:
                apart |= above[parent]
            above.append(apart | sum(1 << parent for parent in parents))
            if joinable := earlier[labels[group[0]]] & ~apart:
                early = joinable.bit_length() - 1
                between = range(early + 1, late)
                before = [groups[i] for i in between if not above[i] >> early & 1]
                after = [groups[i] for i in between if above[i] >> early & 1]
                groups[early : late + 1] = [*before, groups[early] + group, *after]
                break
            earlier[labels[group[0]]] |= 1 << late
        else:
            return groups
