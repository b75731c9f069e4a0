"""Models and their data, from the forms in which people have them."""

from typing import TYPE_CHECKING

from hetq.inputs.sources import demo_names, runs_code
from hetq.lazy import lazy_names

if TYPE_CHECKING:
    from hetq.inputs.data import DataSource, load_data
    from hetq.inputs.models import ModelSource, load_model
    from hetq.inputs.values import Data, Model, Sample

__all__ = [
    "Data",
    "DataSource",
    "Model",
    "ModelSource",
    "Sample",
    "demo_names",
    "load_data",
    "load_model",
    "runs_code",
]

# `sketch` is in this package too, and must not wait for torch.
_LAZY = {
    **dict.fromkeys(["DataSource", "load_data"], "hetq.inputs.data"),
    **dict.fromkeys(["ModelSource", "load_model"], "hetq.inputs.models"),
    **dict.fromkeys(["Data", "Model", "Sample"], "hetq.inputs.values"),
}
__getattr__ = lazy_names(__name__, _LAZY)
