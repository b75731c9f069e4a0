"""An ETRecord, from its JSON alone. Its weights and inputs are pickles, and are never read."""

import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hetq.backends import stock
from hetq.errors import InputError
from hetq.graph.folding import QDQ
from hetq.graph.model import Graph
from hetq.inputs.archives import open_archive
from hetq.inputs.pt2.archive import limited_json
from hetq.ir.describe import describe
from hetq.results.result import Delegate, Finding
from hetq.results.wording import naming
from hetq.seen import findings
from hetq.seen.placing import Placed, bare_plan
from hetq.seen.pte import with_origins
from hetq.seen.values import Call, Method, Seen, usual
from hetq.upstream.formats.etrecord import EDGE, IDENTIFIER, edge_program


def read_etrecord(path: Path) -> Seen:
    with path.open("rb") as file:
        archive = open_archive(file, path.name)
        if IDENTIFIER not in archive.namelist():
            raise InputError(f"{path.name} is a zip archive, but not an ETRecord.")
        methods = tuple(_Record(archive, path.name).methods())
    if not methods:
        raise InputError(
            f"{path.name} has no Edge graph. Save it from to_executorch().get_etrecord()."
        )
    return Seen(path.name, "record", methods, usual(methods))


class _Record:
    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._archive, self._name = archive, name

    def methods(self) -> Iterator[Method]:
        members = self._archive.namelist()
        for member in sorted(members):
            if member.partition("/")[0] == EDGE and f"{member}_state_dict" in members:
                yield self._method(member.partition("/")[2] or "forward", self._json(member))

    def _json(self, member: str) -> Any:
        there = member in self._archive.namelist()
        return limited_json(self._archive, member, self._name) if there else {}

    @cached_property
    def _maps(self) -> tuple[Any, Any]:
        """By method and instruction: the debug handles of its ops, and any delegate."""
        return self._json("debug_handle_map"), self._json("delegate_map")

    def _method(self, name: str, saved: Any) -> Method:
        program, handles = edge_program(saved)
        by_instruction, delegates = (each.get(name, {}) for each in self._maps)
        numbers = {number: index for index, number in enumerate(sorted(delegates, key=int))}
        targets = [stock.target_of(str(delegates[number]["name"]), {}) for number in numbers]
        owners, guessed = _owners(flat := describe(program), handles, by_instruction)
        graph, edge = with_origins(
            Graph(
                replace(node, delegate=numbers.get(owners.get(node.name, "")))
                for node in flat.nodes.values()
            )
        )
        now = Placed(graph, edge, [Delegate(target.backend, ()) for target in targets])
        found = [*findings.of_program(now), *findings.left_on_portable(now)]
        if unsure := tuple(op for op in guessed if op in graph.nodes):
            message = (
                f"An ETRecord gives the parts of a decomposed op one handle, so where "
                f"{naming(graph, unsure)} run is inferred from their order. "
                "The .pte says it exactly."
            )
            found.append(Finding("info", "input-note", unsure, message))
        result = now.result(bare_plan({each.backend: each for each in targets}), found)
        members = defaultdict(list)
        for op, number in owners.items():
            members[number].append(op)
        calls = {
            int(number): Call(None if number in delegates else "", tuple(members[number]))
            for number in by_instruction
        }
        branches = any(step.op.startswith("higher_order.") for step in program.steps)
        return Method(name, graph, {"edge": edge}, result, calls, branches)


def _owners(
    graph: Graph, handles: Mapping[str, int], by_instruction: Any
) -> tuple[dict[str, str], list[str]]:
    """The instruction that runs each node, and the ops for which that is inferred.

    The graph is from before partitioning. Nodes that share a handle take its instructions in turn,
    and a q/dq node goes with the op that it serves if their instructions allow that.
    """
    turns: dict[int | None, list[str]] = defaultdict(list)
    for number in sorted(by_instruction, key=int):
        held = by_instruction[number]
        for handle in held if isinstance(held, list) else [held]:
            turns[handle].append(number)
    owners, guessed, sharers = {}, [], Counter[int | None]()
    ops = Counter(handles.get(node.name) for node in graph.ops if node.kind == "op")
    for node in graph.ops:
        if numbers := turns.get(handle := handles.get(node.name)):
            owners[node.name] = numbers[min(sharers[handle], len(numbers) - 1)]
            sharers[handle] += 1
            if node.kind == "op" and ops[handle] > 1 and numbers[0] != numbers[-1]:
                guessed.append(node.name)
    for node in graph.ops:
        for source in (graph.nodes[name] for name in node.inputs):
            one, op = (node, source) if node.kind == "quantize" else (source, node)
            served = owners.get(op.name) if op.kind == "op" else None
            if one.kind in QDQ and served in turns.get(handles.get(one.name), ()):
                owners[one.name] = served or ""
    return owners, guessed
