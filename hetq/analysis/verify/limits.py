"""A plan's `require`. What it asks of accuracy is in `floors`."""

from collections.abc import Iterator

from hetq.analysis.placed import PlacedModel
from hetq.analysis.verify.verifier import Verification
from hetq.plan import Require
from hetq.results.needs import Memory, Needs
from hetq.results.result import Finding
from hetq.results.wording import naming


def unmet(now: PlacedModel, found: Verification) -> Iterator[Finding]:
    require: Require = now.plan.require
    pte = found.pte
    if found.needs:
        yield from _memory(now, found.needs)
    if (most := require.max_delegates) is not None and len(now.delegates) > most:
        message = f"require.max_delegates is {most}, but the program has {len(now.delegates)}."
        yield Finding("error", "too-many-delegates", (), message)
    if (most := require.max_pte_bytes) is not None and pte and len(pte) > most:
        message = f"require.max_pte_bytes is {most:,}, but the program has {len(pte):,}."
        yield Finding("error", "too-large", (), message)
    for target in require.no_fallback:
        left = [p for p in now.placements.values() if p.requested == target and p.fell_back]
        if nodes := tuple(placement.name for placement in left):
            message = (
                f"require.no_fallback names {target}, but it does not run all of "
                f"{naming(now.graph, nodes)}."
            )
            yield Finding("error", "forbidden-fallback", nodes, message, detail=left[0].reason)


def _memory(now: PlacedModel, needs: Needs) -> Iterator[Finding]:
    limits: dict[str, tuple[Memory, ...]] = {"sram": ("sram",), "ram": ("sram", "dram")}
    for name, memories in limits.items():
        if (most := getattr(now.plan.require, key := f"max_{name}_bytes")) is None:
            continue
        if (used := needs.bytes_in(*memories)) > most:
            message = (
                f"require.{key} is {most:,}, but the program needs {used:,}: "
                f"{needs.itemized(*memories)}."
            )
            yield Finding("error", f"too-much-{name}", _hungriest(now), message)
        elif needs.uncounted and "dram" in memories:
            message = (
                f"require.{key} is met by the {used:,} bytes that can be counted. The delegates of "
                f"{', '.join(needs.uncounted)} allocate more of their own as they load."
            )
            yield Finding("warning", "uncounted-ram", (), message)


def _hungriest(now: PlacedModel) -> tuple[str, ...]:
    """The units of the delegate that its compiler gives the most SRAM."""
    sizes = {
        units: code.estimate.sram_bytes or 0
        for *_, units, code in now.calls
        if code and code.estimate
    }
    return max(sizes, key=sizes.__getitem__, default=())
