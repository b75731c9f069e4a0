"""A plan's `require`. What it asks of accuracy is in `floors`."""

from collections.abc import Iterator

from hetq.analysis.placed import PlacedModel
from hetq.analysis.verify.verifier import Verification
from hetq.plan import Require
from hetq.results.result import Finding
from hetq.results.wording import naming


def unmet(now: PlacedModel, found: Verification) -> Iterator[Finding]:
    require: Require = now.plan.require
    pte = found.pte
    for _, _, units, compiled in now.calls if require.max_sram_bytes else ():
        used = compiled and compiled.estimate and compiled.estimate.sram_bytes
        if compiled and used and used > require.max_sram_bytes:
            message = (
                f"require.max_sram_bytes is {require.max_sram_bytes:,}, but "
                f"{compiled.estimate.by} estimates {used:,} for {naming(now.graph, units)}."
            )
            yield Finding("error", "too-much-sram", units, message)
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
