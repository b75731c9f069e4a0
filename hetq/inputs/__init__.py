"""Models and their data, from the forms in which people have them."""

from hetq.inputs.data import DataSource, load_data
from hetq.inputs.demo import demo_names
from hetq.inputs.models import ModelSource, load_model, runs_code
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
