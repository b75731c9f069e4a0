"""What is wrong or wasteful in a partition. Each finder is a function of a `PlacedModel`."""

from collections.abc import Iterable
from dataclasses import replace

from hetq.analysis.findings import cuts, deployability, fallbacks, leftovers, rescales, sizes
from hetq.analysis.placed import PlacedModel
from hetq.results.result import Finding

_FINDERS = (
    deployability.not_deployable,
    sizes.unbounded,
    fallbacks.turned_down,
    fallbacks.partly_delegated,
    fallbacks.safeguards,
    leftovers.missing_kernels,
    leftovers.quantized_on_portable,
    leftovers.dangling_qdq,
    cuts.fused_patterns,
    cuts.islands,
    cuts.split_regions,
    cuts.mismatched_qparams,
    rescales.lossy,
)
_ORDER = {"error": 0, "warning": 1, "info": 2}


def find(now: PlacedModel, more: Iterable[Finding] = ()) -> tuple[Finding, ...]:
    """Worst first, each with its source line."""
    found = [*more, *(finding for finder in _FINDERS for finding in finder(now))]
    found.sort(key=lambda finding: _ORDER[finding.severity])
    return tuple(
        replace(finding, source=now.graph.nodes[finding.nodes[0]].source)
        if finding.nodes
        else finding
        for finding in found
    )
