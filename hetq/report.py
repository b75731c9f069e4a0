"""The report: a result as plain JSON values."""

from dataclasses import asdict
from typing import Any

from hetq.result import Result

VERSION = 1


def report(result: Result) -> dict[str, Any]:
    return {
        "version": VERSION,
        "ok": result.ok,
        "state": result.state,
        "plan": result.plan.to_dict(),
        "nodes": [
            {
                "name": node.name,
                "module": node.module,
                "op": node.op,
                "requested": node.requested,
                "actual": node.actual,
                "reason": node.reason,
                "delegate": node.delegate,
                "qparams": _plain(node.qparams),
            }
            for node in result.nodes.values()
        ],
        "delegates": [
            {
                "target": delegate.target,
                "nodes": list(delegate.nodes),
                "bytes": delegate.nbytes,
                "rescales": list(map(_plain, delegate.rescales)),
            }
            for delegate in result.delegates
        ],
        "boundaries": [
            {
                "tensor": boundary.tensor,
                "from": boundary.source,
                "to": boundary.destination,
                "kind": boundary.kind,
                "bytes": boundary.nbytes,
                "from_qparams": _plain(boundary.source_qparams),
                "to_qparams": _plain(boundary.destination_qparams),
                "converted_by": list(boundary.converted_by),
                "estimated_added_db": boundary.added_db,
                "estimated_clipped": boundary.clipped,
            }
            for boundary in result.boundaries
        ],
        "quantized_io": {name: _plain(grid) for name, grid in result.quantized_io.items()},
        "accuracy": _plain(result.accuracy),
        "findings": [
            {
                "severity": finding.severity,
                "kind": finding.kind,
                "nodes": list(finding.nodes),
                "message": finding.message,
                "source": finding.source,
                "detail": finding.detail,
                "fixes": [fix.label for fix in finding.fixes],
            }
            for finding in result.findings
        ],
        "pte_bytes": result.pte_bytes,
    }


def _plain(value: Any) -> dict[str, Any] | None:
    if value is None:
        return None
    return {key: list(v) if isinstance(v, tuple) else v for key, v in asdict(value).items()}
