"""Values as plain JSON, for the report."""

import json
from typing import Any

from pydantic_core import to_json


def plain(value: Any) -> Any:
    """JSON has no infinity, so the SQNR of an exact result is null."""
    return json.loads(to_json(value, inf_nan_mode="null"))


def picked(value: Any, *same: str, **renamed: str) -> dict[str, Any]:
    """Those of its attributes that the report has, some under other names."""
    names = {name: name for name in same} | renamed
    return {key: getattr(value, name) for key, name in names.items()}
