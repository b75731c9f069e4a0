import copy
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from hetq.errors import InputError
from hetq.inputs.models.load import load_model
from hetq.inputs.sources import demo_names, runs_code
from hetq.resources import resource

X = torch.ones(2, 4)


def test_demo_is_trained_and_brings_its_plan_and_data():
    assert demo_names() == ["digits"]
    model = load_model("demo:digits")
    run = model.program.module()
    held_out = zip(model.eval_data.samples, model.eval_data.labels, strict=True)
    assert sum(run(*sample).argmax(1) == label for sample, label in held_out) >= 190
    assert len(model.data.samples) == 64
    assert {rule.target for rule in model.plan.rules} == {"npu"}


def test_demo_holds_no_paths_of_the_machine_that_made_it():
    assert b'File \\"/' not in resource("assets/demo/digits/model.pt2").read_bytes()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls = nn.BatchNorm1d(4), 0

    def forward(self, x):
        self.calls += 1
        return self.norm(x)


def test_module_is_exported_in_eval_mode_and_left_alone():
    module = Counting()
    before = copy.deepcopy(module.state_dict())
    model = load_model((module, (X,)))
    for tensor in model.program.state_dict.values():
        tensor.detach().add_(1)
    assert module.training and module.norm.training and module.calls == 0
    torch.testing.assert_close(module.state_dict(), before)
    assert model.name == "Counting"
    assert "eval mode" in model.notes[0]


class Difference(nn.Module):
    def forward(self, a, b):
        return a - b


def test_keyword_inputs_and_one_tensor_given_twice():
    model = load_model((Difference(), {"b": X, "a": X}))
    torch.testing.assert_close(model.program.module()(b=X, a=3 * X), 2 * X)


def test_program_is_taken_as_it_is():
    program = torch.export.export(nn.ReLU(), (X,))
    assert load_model(program).program is program
    assert load_model((program.module(), X)).example[0].shape == X.shape


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(4), nn.Dropout(0.5)])
def test_program_in_training_mode(layer):
    with pytest.raises(InputError, match=r"training mode: \w+ in 0 .*module.eval\(\)"):
        load_model(torch.export.export(nn.Sequential(layer), (X,)))


@pytest.mark.parametrize("layer", [nn.InstanceNorm1d(2), nn.Dropout(0.0)])
def test_training_mode_that_changes_nothing_is_accepted(layer):
    assert load_model(torch.export.export(layer, (X,))).notes == ()


FACTORIES = """
import sys
import torch
from beside_the_factory import WIDTH

def tiny():
    return torch.nn.Linear(WIDTH, 2), (torch.ones(2, WIDTH),), ({0: torch.export.Dim("n")},)

def raises():
    raise KeyError("no weights")

def exits():
    sys.exit(3)

def bare():
    return torch.nn.ReLU()

def nothing():
    pass

class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x

def branching():
    return Branching(), (torch.ones(2),)
"""


@pytest.fixture
def factories(tmp_path, monkeypatch):
    (tmp_path / "beside_the_factory.py").write_text("WIDTH = 4")
    (tmp_path / "my_nets.py").write_text(FACTORIES)
    (tmp_path / "broken.py").write_text("def (")
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("my_nets", "beside_the_factory"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("source", ["my_nets.py:tiny", "my_nets:tiny"])
def test_factory_in_a_file_or_a_module(factories, source):
    model = load_model(source)
    assert (model.name, len(model.program.range_constraints)) == ("tiny", 1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("my_nets.py:tinny", "no function 'tinny'. Did you mean 'tiny'"),
        ("my_net.py:tiny", "no file my_net.py. Did you mean 'my_nets.py'"),
        ("my_nets.py", "my_nets.py:FUNCTION"),
        ("my_nets.py:raises", "raised KeyError at my_nets.py, line 10: 'no weights'"),
        ("my_nets.py:exits", "raised SystemExit"),
        ("my_nets.py:bare", "is a module without example inputs"),
        ("my_nets.py:nothing", "is NoneType"),
        ("my_nets.py:branching", "Cannot export branching: .* at my_nets.py, line 23"),
        ("broken.py:f", "SyntaxError"),
        ("absent_package:f", "No module named 'absent_package'"),
        ("demo:digit", "Did you mean 'digits'"),
        ("huggingface:a/b", "Unknown kind of model"),
        ("absent.pt2", "no file absent.pt2"),
        (".", "is a folder"),
    ],
)
def test_bad_source(factories, source, message):
    with pytest.raises(InputError, match=message):
        load_model(source)


def test_only_factories_run_code():
    assert all(map(runs_code, ["a.py:f", r"C:\nets\a.py:f", "my dir/a.py:f", "pkg.nets:f"]))
    safe = ["a.pt2", r"C:\a.pt2", "C:a", "demo:digits", "timm:resnet18", "hf:a.py:f", "a.py"]
    assert not any(map(runs_code, safe))


def write_npz(path):
    with path.open("wb") as file:
        np.savez(file, X.numpy())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save({"w": X}, path), "state dict"),
        (lambda path: torch.save({"w": X}, path, _use_new_zipfile_serialization=False), "state d"),
        (lambda path: save_file({"w": X}, path), "state dict"),
        (lambda path: torch.jit.trace(nn.ReLU(), X).save(str(path)), "TorchScript"),
        (lambda path: path.write_bytes(b"\x08\x0a\x12\x07pytorch"), "ONNX"),
        (lambda path: path.write_bytes(b"\x1c\0\0\0ET12" + bytes(40)), "lowered already"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs"),
        (write_npz, "Give it as the data"),
        (lambda path: path.write_text("hello"), r"not a \.pt2"),
        (lambda path: path.touch(), "empty"),
    ],
)
def test_other_files_are_recognised_whatever_their_name(tmp_path, write, message):
    write(tmp_path / "model.pt2")
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "model.pt2")


@pytest.mark.parametrize("kept", [0.01, 0.5, 0.99])
def test_cut_file(small_pt2, tmp_path, kept):
    content = small_pt2.read_bytes()
    (tmp_path / "cut.pt2").write_bytes(content[: int(kept * len(content))])
    with pytest.raises(InputError, match="cut short"):
        load_model(tmp_path / "cut.pt2")


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("source", "shape"),
    [
        ("timm:resnet18.a1_in1k", (1, 3, 224, 224)),
        ("hf:microsoft/resnet-50", (1, 3, 224, 224)),
        ("hf:distilbert/distilgpt2", (1, 64)),
    ],
)
def test_pretrained_by_name(source, shape):
    model = load_model(source)
    assert model.example[0].shape == shape
    assert (model.preprocessing is not None) == (len(shape) == 4)


@pytest.mark.pretrained
def test_hugging_face_output_class_is_read_as_a_dict(tmp_path):
    model = load_model("hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    torch.export.save(model.program, tmp_path / "model.pt2")
    inputs = model.program.example_inputs[1]
    result = load_model(tmp_path / "model.pt2").program.module()(**inputs)
    torch.testing.assert_close(result, {"logits": model.program.module()(**inputs).logits})


@pytest.mark.parametrize("source", ["timm:resnet_18", "torchvision:resnet_18"])
def test_misspelt_name_is_caught_before_any_download(source):
    with pytest.raises(InputError, match="Did you mean 'resnet18'"):
        load_model(source)
