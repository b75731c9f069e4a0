"""Giving each region its integer ends, as the last step before the program is emitted."""

from dataclasses import replace

from hetq.compile.engine import Engine
from hetq.compile.ports import is_exposed, output_names, with_handoff
from hetq.jobs.job import Work
from hetq.link.handoffs import Handoffs, plan_handoffs
from hetq.partition.answers import Handoff, Lowered
from hetq.partition.settle import Part, Partition
from hetq.plan import Plan


def hand_off(
    engine: Engine, plan: Plan, partition: Partition, work: Work
) -> tuple[Partition, Handoffs]:
    """A region whose q/dq steps are inside its delegates is lowered again without them.

    That is left until now so that an edit never waits for the neighbours of what it changed. If a
    backend then takes other ops, or fails, those tensors pass as floats after all.
    """
    parts, refused = partition.parts, set[str]()
    while True:
        handoffs = plan_handoffs(engine.model, plan, parts, refused)
        wanted = list(zip(parts, handoffs.parts, strict=True))
        again = {
            replace(part.region, handoff=handoff): part.lowered
            for part, handoff in wanted
            if not is_exposed(part.lowered, handoff)
        }
        answers = engine.lower(list(again), work, "linking")
        failed = [
            r.handoff for r, before in again.items() if not _alike(before, answers[r].lowered)
        ]
        if not failed:
            break
        refused.update(
            tensor for handoff in failed for tensor in (*dict(handoff.takes), *handoff.gives)
        )

    def linked(part: Part, handoff: Handoff) -> Part:
        region, one = replace(part.region, handoff=handoff), part.lowered
        answer = answers.get(region) or replace(part.answer, lowered=trimmed(one, handoff))
        return replace(part, region=region, answer=answer)

    return replace(partition, parts=tuple(linked(*pair) for pair in wanted)), handoffs


def trimmed(one: Lowered, handoff: Handoff) -> Lowered:
    """A region without the q/dq steps, outside its delegates, that the hand-off makes needless."""
    return replace(
        one,
        quantized=with_handoff(one.quantized, one.gives, handoff),
        edge=with_handoff(one.edge, one.gives, handoff),
        gives=output_names(one.gives, handoff),
    )


def _alike(before: Lowered, after: Lowered | None) -> bool:
    if after is None or after.kernelless != before.kernelless:
        return False
    return list(after.delegates.values()) == list(before.delegates.values())
