"""Models and their data, from the forms in which people have them."""

from typing import TYPE_CHECKING

from hetq.inputs.sources import demo_names, runs_code
from hetq.lazy import lazy_names

if TYPE_CHECKING:
    from hetq.inputs.data.load import DataSource, load_data
    from hetq.inputs.models.load import ModelSource, load_model
    from hetq.inputs.values import Data, Model

__all__ = [
    "Data",
    "DataSource",
    "Model",
    "ModelSource",
    "demo_names",
    "load_data",
    "load_model",
    "runs_code",
]

# `sketch` is in this package too, and must not wait for torch.
_LAZY = {
    **dict.fromkeys(["DataSource", "load_data"], "hetq.inputs.data.load"),
    **dict.fromkeys(["ModelSource", "load_model"], "hetq.inputs.models.load"),
    **dict.fromkeys(["Data", "Model"], "hetq.inputs.values"),
}
__getattr__ = lazy_names(__name__, _LAZY)
