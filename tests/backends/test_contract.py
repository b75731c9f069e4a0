"""Schemes as values, and what an adapter's version covers."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import hetq
from hetq.backends import Scheme, integer_scheme, registry
from hetq.backends.xnnpack import Xnnpack
from hetq.errors import InputError
from hetq.plan import Target


def numerics(backend, scheme=None, **options):
    return registry.adapter(Target(backend=backend, quantization=scheme, options=options)).numerics


def test_a_schemes_value_follows_the_targets_options():
    grouped = numerics("xnnpack", "int4-grouped", group_size=64)
    assert (grouped.weight_bits, grouped.granularity, grouped.block_size) == (4, "block", 64)
    assert grouped.dynamic and grouped.static_type is None
    assert numerics("tosa", per_channel=False).granularity == "tensor"
    assert numerics("xnnpack", "int8-dynamic", per_channel=False).granularity == "channel"
    assert [numerics("openvino", weight_bits=n).weight_bits for n in (7, 8)] == [7, 8]


def test_descriptions_and_tables_stand_for_values():
    class Tables(Xnnpack):
        schemes = {"int8": "inherited", "wide": "own"}
        activations = {"int8": "int8", "wide": "int16"}

    class Mixed(Tables):
        schemes = {"wide": "still wide", "int8": integer_scheme("uint8")}

    assert Tables.scheme_named("int8") == Scheme("inherited", "int8", dynamic_form="int8-dynamic")
    assert Mixed.activations == {"wide": "int16", "int8": "uint8"}
    assert Mixed.scheme_named("wide").is_wide and not Mixed.dynamic_schemes


@pytest.mark.parametrize(
    ("backend", "scheme", "wider"),
    [
        ("tosa", "int8", "a16w8"),
        ("qnn", "a16w4", "a16w8"),
        ("tosa", "a16w8", None),
        ("xnnpack", "int8", None),
    ],
)
def test_a_target_widens_to_its_finest_16_bit_scheme(backend, scheme, wider):
    options = {"observer": "min-max"}
    found = registry.widened(Target(backend=backend, quantization=scheme, options=options))
    assert found == (wider and Target(backend=backend, quantization=wider, options=options))


ADAPTER = """
from hetq.backends.xnnpack import Xnnpack
from beside_names import NAME

class Beside(Xnnpack):
    name = NAME
    packages = ("beside-sdk",)

    def partitioner(self):
        from beside_tools.making import make
        return make()
"""


@pytest.fixture
def adapter_file(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_from_files", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "beside_tools").mkdir()
    (tmp_path / "beside_tools/making.py").write_text("from beside_deep import make\n")
    (tmp_path / "beside_deep.py").write_text(
        "from executorch.backends.xnnpack.partition.xnnpack_partitioner import "
        "XnnpackPartitioner as make\n"
    )
    (tmp_path / "beside_names.py").write_text("NAME = 'beside'\n")
    (tmp_path / "adapter.py").write_text(ADAPTER)
    return tmp_path / "adapter.py"


def versions(file, *names):
    """As a new process finds them, with any distributions in the file's folder."""
    code = (
        "import sys; from hetq.backends import registry; from hetq.plan import Target\n"
        "registry.register_file(sys.argv[1])\n"
        "print(*(registry.adapter(Target(backend=n)).version for n in sys.argv[2:]))"
    )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(file.parent / "site"), *sys.path])}
    return subprocess.check_output([sys.executable, "-c", code, file, *names], env=env).split()


def test_workers_import_the_modules_beside_a_backend_file(adapter_file):
    registry.register_file(adapter_file)
    plan = {"targets": {"npu": {"backend": "beside"}}, "default": "npu"}
    model = nn.Linear(4, 4).eval(), (torch.randn(2, 4),)
    with hetq.open(model, plan=plan) as project:
        assert [delegate.target for delegate in project.lower().delegates] == ["npu"]


def test_the_version_changes_with_a_module_that_is_imported_and_with_no_other(adapter_file):
    first = versions(adapter_file, "beside")
    adapter_file.with_name("net.py").write_text("unrelated = True\n")
    assert versions(adapter_file, "beside") == first
    adapter_file.with_name("beside_deep.py").write_text("make = None\n")
    assert versions(adapter_file, "beside") != first


def test_the_version_changes_with_the_packages_that_a_backend_declares(adapter_file):
    users = {"beside-sdk": "beside", "nncf": "openvino", "coremltools": "coreml"}
    users |= {"ai-ml-sdk-model-converter": "vgf", "ethos-u-vela": "ethos-u"}
    before = versions(adapter_file, *users.values(), "tosa")
    for name in users:
        record = adapter_file.parent / "site" / f"{name.replace('-', '_')}-99.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {name}\nVersion: 99\n")
    after = versions(adapter_file, *users.values(), "tosa")
    assert [a != b for a, b in zip(before, after, strict=True)] == [True] * len(users) + [False]


def test_two_files_may_not_each_bring_a_module_of_one_name(adapter_file, tmp_path):
    registry.register_file(adapter_file)
    (other := tmp_path / "other").mkdir()
    (other / "beside_names.py").write_text("NAME = 'other'\n")
    (other / "adapter.py").write_text(ADAPTER)
    with pytest.raises(InputError, match="each have a module beside_names"):
        registry.register_file(other / "adapter.py")
