"""The models that ship with hetq. Each is a folder with a model, a plan and samples."""

from dataclasses import replace

from hetq.errors import InputError, nearest
from hetq.inputs.data import load_data
from hetq.inputs.model_files import open_model_file
from hetq.inputs.values import Model
from hetq.plan import load_plan
from hetq.resources import resource


def demo_names() -> list[str]:
    """The names that may follow `demo:`."""
    return sorted(path.parent.name for path in resource("assets/demo").glob("*/model.pt2"))


def load_demo(name: str) -> Model:
    if name not in demo_names():
        raise InputError(f"There is no demo named {name!r}. {nearest(name, demo_names())}")
    folder = resource("assets/demo") / name
    model = open_model_file(folder / "model.pt2")
    return replace(
        model,
        name=name,
        plan=load_plan(folder / "plan.json"),
        data=load_data(folder / "calibration.npz", model),
        eval_data=load_data(folder / "held_out.npz", model),
    )
