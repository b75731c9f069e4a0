import json
import zipfile

import pytest
import torch


class Small(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 3)
        self.table = torch.ones(3)

    def forward(self, x):
        return {"scores": torch.relu(self.linear(x)) + self.table}


@pytest.fixture(scope="session")
def small_pt2(tmp_path_factory):
    """A saved model with a weight, a constant, a dynamic batch and a dict for its output."""
    path = tmp_path_factory.mktemp("small") / "small.pt2"
    shapes = ({0: torch.export.Dim("batch", max=8)},)
    program = torch.export.export(Small(), (torch.randn(2, 4),), dynamic_shapes=shapes)
    torch.export.save(program, path)
    return path


class Members(dict):
    """The members of a `.pt2`, to edit and save again. JSON members are parsed."""

    def __init__(self, source, path):
        self.path = path
        with zipfile.ZipFile(source) as archive:
            for name in archive.namelist():
                content = archive.read(name)
                self[name.partition("/")[2]] = json.loads(content) if ".json" in name else content
        self.program = self["models/model.json"]
        self.module = self.program["graph_module"]
        self.graph = self.module["graph"]
        self.call = self.module["module_call_graph"][0]["signature"]
        self.weights = self["data/weights/model_weights_config.json"]["config"]
        self.constants = self["data/constants/model_constants_config.json"]["config"]

    def replace(self, old, new):
        """Replaces a JSON string wherever it is."""
        for name in [name for name in self if ".json" in name]:
            self[name] = json.loads(json.dumps(self[name]).replace(*map(json.dumps, (old, new))))

    def save(self, compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(self.path, "w", compression) as archive:
            for name, content in self.items():
                data = content if isinstance(content, bytes) else json.dumps(content)
                archive.writestr(f"edited/{name}", data)
        return self.path


@pytest.fixture
def members(small_pt2, tmp_path):
    return Members(small_pt2, tmp_path / "edited.pt2")


@pytest.fixture
def marker(tmp_path):
    """A folder that exists only if something from a file was run."""
    return tmp_path / "marker"


@pytest.fixture
def marking(marker):
    """An object that makes the marker when it is unpickled."""

    class Marking:
        def __reduce__(self):
            return eval, (f"__import__('os').mkdir({str(marker)!r})",)

    return Marking()
