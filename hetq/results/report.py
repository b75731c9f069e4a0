"""The report: a result as plain JSON values."""

import json
from typing import Any

from pydantic_core import to_json

from hetq.results.accuracy import Accuracy
from hetq.results.result import Result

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
                "qparams": plain(node.qparams),
            }
            for node in result.nodes.values()
        ],
        "delegates": [
            {
                "target": delegate.target,
                "nodes": list(delegate.nodes),
                "bytes": delegate.nbytes,
                "rescales": list(map(plain, delegate.rescales)),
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
                "from_qparams": plain(boundary.source_qparams),
                "to_qparams": plain(boundary.destination_qparams),
                "converted_by": list(boundary.converted_by),
                "estimated_added_db": boundary.added_db,
                "estimated_clipped": boundary.clipped,
            }
            for boundary in result.boundaries
        ],
        "quantized_io": {name: plain(grid) for name, grid in result.quantized_io.items()},
        "accuracy": result.accuracy and accuracy_report(result.accuracy),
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


def accuracy_report(accuracy: Accuracy) -> dict[str, Any]:
    derived = ("sqnr_db", "outputs_db", "exact")
    return plain({name: getattr(accuracy, name) for name in derived}) | plain(accuracy)


def plain(value: Any) -> Any:
    """JSON has no infinity, so the SQNR of an exact result is null."""
    return json.loads(to_json(value, inf_nan_mode="null"))
