"""An ETRecord, with which ExecuTorch's Inspector ties a run's events to Edge ops."""

import io
from collections import defaultdict
from dataclasses import dataclass

from hetq.errors import HetqError
from hetq.export.built import Built
from hetq.ir.inlining import inlined
from hetq.ir.materialize import Materializer
from hetq.ir.program import Compiled, Program
from hetq.jobs.job import Job
from hetq.link.program import Linked, link


@dataclass(frozen=True)
class _Record(Job):
    """The Edge graph is the linked one, with each delegate's ops in place of its call."""

    linked: Linked

    def __call__(self) -> bytes:
        from executorch.devtools.etrecord import ETRecord

        from hetq.link.emit import edge_verifiers, executorch_program

        program, model = self.linked.program, self.linked.stored.model
        contents, (flat, calls) = self.linked.contents(), inlined(program)
        numbers = {step.name: number for number, step in enumerate(flat.steps, 1)}
        handles = defaultdict(list)
        for name, number in numbers.items():
            handles[calls[name].name if name in calls else name].append(number)

        edge = Materializer(flat, contents).exported(
            model.state, model.writes, None, edge_verifiers()
        )
        made = (node for node in edge.graph.nodes if node.op == "call_function")
        for node, number in zip(made, numbers.values(), strict=True):
            node.meta["debug_handle"] = number
        record = ETRecord(edge_dialect_program=edge)
        record.add_executorch_program(executorch_program(program, contents, model, handles))
        record.save(file := io.BytesIO())
        return file.getvalue()


def etrecord(built: Built, stem: str) -> dict[str, bytes]:
    engine = built.engine
    linked = link(engine, built.linked.partition.parts, built.linked.ends)
    for step in linked.program.steps:
        if any(any(inner.find(Compiled)) for body in step.find(Program) for inner in body.steps):
            raise HetqError(f"An ETRecord cannot hold the delegates inside {step.origin}.")
    return {f"{stem}.etrecord": engine.jobs.run([_Record(linked)], built.work, "linking")[0]}
