"""The report: a result as plain JSON values."""

from dataclasses import asdict
from typing import Any

from hetq.graph.model import QParams
from hetq.result import Result

VERSION = 1


def report(result: Result) -> dict[str, Any]:
    accuracy = result.accuracy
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
                "qparams": _qparams(node.qparams),
            }
            for node in result.nodes.values()
        ],
        "delegates": [
            {"target": delegate.target, "nodes": list(delegate.nodes), "bytes": delegate.nbytes}
            for delegate in result.delegates
        ],
        "boundaries": [
            {
                "tensor": boundary.tensor,
                "from": boundary.source,
                "to": boundary.destination,
                "kind": boundary.kind,
                "bytes": boundary.nbytes,
                "from_qparams": _qparams(boundary.source_qparams),
                "to_qparams": _qparams(boundary.destination_qparams),
            }
            for boundary in result.boundaries
        ],
        "accuracy": accuracy and {**asdict(accuracy), "outputs_db": list(accuracy.outputs_db)},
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
        "pte_bytes": result.pte and len(result.pte),
    }


def _qparams(qparams: QParams | None) -> dict[str, Any] | None:
    if qparams is None:
        return None
    return {
        **asdict(qparams),
        "scales": list(qparams.scales),
        "zero_points": list(qparams.zero_points),
    }
