"""What firmware is built from: the program, a C header, and its operators for a selective build."""

import json
import re

from hetq.export.built import Built
from hetq.export.text import templates, versions
from hetq.results.needs import MEMORIES, USES

_C_TYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float32": "float",
    "float64": "double",
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
    "bool": "uint8_t",
    "int": "int64_t",
    "double": "double",
}
"""C has no portable 16-bit float, so those are given as their bits."""


def firmware(built: Built, stem: str) -> dict[str, bytes]:
    needs, pte = built.result.needs, built.result.pte
    assert needs and pte
    names = [port.name for port in needs.inputs]
    first = len(needs.outputs) - len(built.linked.model.outputs)
    feedback = built.result.plan.feedback
    values = {
        "needs": needs,
        "prefix": _identifier(stem),
        "pte_bytes": len(pte),
        "versions": versions(),
        "uses": USES,
        "memories": MEMORIES,
        "c_types": _C_TYPES,
        "c_string": _c_string,
        "fed_by": {names.index(n): first + at for n, at in feedback.items() if n in names},
    }

    def rendered(template: str) -> bytes:
        return templates.get_template(f"firmware/{template}.jinja").render(values).encode()

    return {
        f"{stem}.pte": pte,
        f"{stem}.h": rendered("model.h"),
        f"{stem}.cmake": rendered("model.cmake"),
        "selected_operators.yaml": rendered("selected_operators.yaml"),
        "needs.json": (json.dumps(needs.to_dict(), indent=2) + "\n").encode(),
    }


def _identifier(name: str) -> str:
    words = re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_")
    return words if words[:1].isalpha() else f"MODEL_{words}".rstrip("_")


def _c_string(text: str) -> str:
    """All but plain characters are in octal, so that no name can end the string or the line."""
    escaped = re.sub(rb"[^\w .:-]", lambda found: b"\\%03o" % found[0][0], text.encode())
    return f'"{escaped.decode()}"'
