"""The models that ship with hetq. Each is a folder with a model, a plan and samples."""

from dataclasses import replace

from hetq.inputs.data.load import load_data
from hetq.inputs.models.saved import open_model_file
from hetq.inputs.sources import demo_folder
from hetq.inputs.values import Model
from hetq.plan import load_plan


def load_demo(name: str) -> Model:
    folder = demo_folder(name)
    model = open_model_file(folder / "model.pt2")
    return replace(
        model,
        name=name,
        plan=load_plan(folder / "plan.json"),
        data=load_data(folder / "calibration.npz", model),
        eval_data=load_data(folder / "held_out.npz", model),
    )
