"""What is wrong or wasteful in a partition. Each finder is a function of a `PlacedModel`."""

from collections.abc import Iterable
from dataclasses import replace

from hetq.analysis.findings import (
    custom,
    cuts,
    deployability,
    devices,
    fallbacks,
    feedback,
    leftovers,
    rescales,
    sizes,
)
from hetq.analysis.placed import PlacedModel
from hetq.results.needs import Needs
from hetq.results.result import Finding

_FINDERS = (
    deployability.not_deployable,
    devices.lacking_targets,
    sizes.unbounded,
    fallbacks.turned_down,
    fallbacks.partly_delegated,
    fallbacks.safeguards,
    leftovers.missing_kernels,
    custom.without_kernels,
    leftovers.quantized_on_portable,
    leftovers.dangling_qdq,
    cuts.fused_patterns,
    cuts.islands,
    cuts.split_regions,
    cuts.mismatched_qparams,
    rescales.lossy,
    devices.dynamic_drawbacks,
    feedback.unshared_grids,
)
_ORDER = {"error": 0, "warning": 1, "info": 2}


def find(
    now: PlacedModel, more: Iterable[Finding] = (), needs: Needs | None = None
) -> tuple[Finding, ...]:
    """Worst first, each with its source line."""
    found = [*more, *(finding for finder in _FINDERS for finding in finder(now))]
    found += devices.unmet_needs(now, needs) if needs else ()
    found.sort(key=lambda finding: _ORDER[finding.severity])
    return tuple(
        replace(finding, source=now.graph.nodes[finding.nodes[0]].source)
        if finding.nodes
        else finding
        for finding in found
    )
