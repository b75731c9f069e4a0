"""How two plans differ, as far as that shows without a model."""

import json
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any, Literal, NamedTuple

from hetq.plan.schema import Plan


class Difference(NamedTuple):
    sign: Literal["-", "+"]
    """Only in the first plan, or only in the second."""
    line: str


def differences(first: Plan, second: Plan) -> list[Difference]:
    old, new = list(_lines(first)), list(_lines(second))
    found: list[Difference] = []
    for kind, a, b, c, d in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind != "equal":
            found += [Difference("-", line) for line in old[a:b]]
            found += [Difference("+", line) for line in new[c:d]]
    return found


def _lines(plan: Plan) -> Iterator[str]:
    """The order of rules has a meaning, and that of keys has none."""

    def written(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, sort_keys=True)

    for key, value in plan.to_dict().items():
        if key == "rules":
            for rule in value:
                yield f"rule {written(rule.pop('target'))}: {written(rule)}"
        elif key in ("$schema", "pins"):
            continue
        elif isinstance(value, dict):
            yield from (f"{key} {written(name)}: {written(value[name])}" for name in sorted(value))
        else:
            yield f"{key}: {written(value)}"
