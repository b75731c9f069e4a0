"""Each route by which a `.pt2` runs code. The code only makes an empty folder."""

import contextlib
import io
import json
import pickle
import sys
import zipfile

import pytest
import torch

from hetq.errors import InputError
from hetq.inputs import limits
from hetq.inputs.models.load import load_model


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def use(program):
    return program.module()(torch.ones(2, 4))


@pytest.fixture
def code(marker):
    """An expression without quotes or dots, so that it fits wherever a name is pasted."""
    source = f"__import__('os').mkdir({str(marker)!r})"
    return f"eval(bytes({list(source.encode())}))"


@pytest.fixture
def module_name(tmp_path, marker, monkeypatch):
    """A module that makes the marker when it is imported."""
    (tmp_path / "marks.py").write_text(f"import os\nos.mkdir({str(marker)!r})\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield "marks"
    sys.modules.pop("marks", None)


@pytest.fixture
def closed(members, marker):
    """Checks that hetq leaves no marker, and that torch's own loader does leave one."""

    def check(refusal=None, live=True):
        path = members.save()
        model = None
        if refusal:
            with pytest.raises(InputError, match=refusal):
                load_model(path)
        else:
            model = load_model(path)
            use(model.program)
        assert not marker.exists()
        if live:
            with contextlib.suppress(Exception):
                use(torch.export.load(path))
            assert marker.exists()
        return model

    return check


def test_pickled_example_inputs_are_dropped(members, marking, closed):
    members["data/sample_inputs/model.pt"] = saved(((marking,), {}))
    model = closed()
    assert model.example is None
    assert "pickled Python objects" in model.notes[0]


def test_pickled_weight(members, marking, closed):
    entry = members.weights["linear.bias"]
    entry["use_pickle"] = True
    members[f"data/weights/{entry['path_name']}"] = saved(marking)
    closed("'linear.bias' as a pickled object.*torch.export.load")


@pytest.mark.parametrize(
    ("member", "dump", "live"),
    [
        ("tensor_9", saved, True),
        ("opaque_obj_0", pickle.dumps, True),
        ("custom_obj_0", saved, False),
    ],
)
def test_pickled_constant(members, marking, closed, member, dump, live):
    members.constants["table"].update(path_name=member, use_pickle=True)
    members[f"data/constants/{member}"] = dump(marking)
    closed("'table' as a pickled object", live)


@pytest.mark.parametrize("kind", ["weights", "constants"])
def test_legacy_pickles_are_not_read(members, marking, closed, kind):
    members[f"data/{kind}/model.pt"] = saved({"x": marking})
    closed()


def test_the_old_format_is_refused(tmp_path, marking, marker):
    with zipfile.ZipFile(tmp_path / "old.pt2", "w") as archive:
        archive.writestr("version", "8.2")
        archive.writestr("serialized_exported_program.json", "{}")
        archive.writestr("serialized_state_dict.pt", saved(marking))
    with pytest.raises(InputError, match=r"torch 2\.7 or older"):
        load_model(tmp_path / "old.pt2")
    assert not marker.exists()


@pytest.mark.parametrize("form", ["eval({code!r})", "Max({code!r}, Integer(1))"])
def test_shape_expression(members, code, closed, form):
    members.graph["tensor_values"]["x"]["sizes"][0]["as_expr"]["expr_str"] = form.format(code=code)
    closed("not plain arithmetic", live=form.startswith("eval"))


def test_symbol_name(members, code, closed):
    members.graph["tensor_values"]["x"]["sizes"][0]["as_expr"]["expr_str"] = f"Symbol({code!r})"
    closed("not plain arithmetic", live=False)


def test_guards_are_dropped(members, code, closed):
    members.program["guards_code"] = [f"{code} is None"]
    closed()


def test_compiled_code_is_never_loaded(members, closed):
    members["data/aotinductor/model/model.wrapper.so"] = b"loading this would fail"
    closed(live=False)
    del members["models/model.json"]
    closed("AOTInductor", live=False)


def test_tree_spec_with_a_default_factory(members, module_name, closed):
    version, tree = json.loads(members.call["out_spec"])
    tree["type"] = "collections.defaultdict"
    tree["context"] = {
        "default_factory_module": module_name,
        "default_factory_name": "os",
        "dict_context": ["scores"],
    }
    members.call["out_spec"] = json.dumps([version, tree])
    assert list(use(closed().program)) == ["scores"]


def test_tree_spec_with_an_enum(members, module_name, closed):
    version, tree = json.loads(members.call["out_spec"])
    tree["context"] = json.dumps([{"__enum__": True, "fqn": f"{module_name}:Kind", "name": "A"}])
    members.call["out_spec"] = json.dumps([version, tree])
    assert list(use(closed().program)) == ["A"]


def test_name_of_an_input(members, code, closed):
    members.replace("x", f"x={code}")
    closed("paste into Python source")


def test_name_of_an_argument(members, code, closed):
    members.call["forward_arg_names"] = [f"x={code}"]
    closed("paste into Python source", live=False)


def test_name_of_a_weight(members, code, closed):
    members.replace("linear.bias", f'linear.0"+str({code})+"')
    closed("paste into Python source")


def test_weight_that_names_pythons_own_attributes(members, closed):
    members.replace("linear.bias", "linear.__class__.bias")
    closed("Python's own attributes", live=False)


def test_name_of_a_keyword(members, code, closed):
    argument = {"name": f"a={code}, b", "arg": {"as_int": 1}, "kind": 2}
    members.graph["nodes"][-1]["inputs"].append(argument)
    closed("paste into Python source", live=False)


def test_key_of_an_input(members, code, closed):
    version, tree = json.loads(members.call["in_spec"])
    args = tree["children_spec"][0]
    keyed = {"type": "builtins.dict", "context": json.dumps([f'"+str({code})+"'])}
    args["children_spec"] = [{**keyed, "children_spec": args["children_spec"]}]
    members.call["in_spec"] = json.dumps([version, tree])
    closed("paste into Python source", live=False)


@pytest.mark.parametrize(
    "target",
    [
        "torch.os.mkdir",
        "torch.ops.aten.save.default",
        "torch.ops.aten.from_file.default",
        "torch.ops.higher_order.flat_apply",
        "_operator.call",
    ],
)
def test_call_of_anything_but_a_tensor_operator(members, marker, closed, target):
    argument = {"name": "", "arg": {"as_string": str(marker)}, "kind": 1}
    call = {"target": target, "inputs": [argument], "outputs": [], "metadata": {}, "name": "call"}
    members.graph["nodes"].append(call)
    closed("not one of torch's tensor operators", live=False)


def test_function_passed_as_an_argument(members, closed):
    members.graph["nodes"][-1]["inputs"][1]["arg"] = {"as_operator": "torch.os.mkdir"}
    closed("not one of torch's tensor operators", live=False)


def test_too_many_ops(members):
    members.graph["nodes"] = [{"target": ""}] * (limits.MAX_OPS + 1)
    with pytest.raises(InputError, match="100,001 ops, and the limit is 100,000"):
        load_model(members.save())


def test_archive_that_unpacks_to_far_more_than_its_size(members):
    with zipfile.ZipFile(members.save(), "a") as archive:
        archive.writestr("edited/data/weights/weight_9", b"")
        archive.getinfo("edited/data/weights/weight_9").file_size = 2**31
    with pytest.raises(InputError, match=r"Unpacked, edited\.pt2 takes 2,048 MiB"):
        load_model(members.path)


def test_tower_of_powers_in_a_shape(members):
    size = members.graph["tensor_values"]["x"]["sizes"][0]["as_expr"]
    size["expr_str"] = "Pow(Integer(9), Pow(Integer(9), Integer(60)))"
    with pytest.raises(InputError, match="too large"):
        load_model(members.save())


def test_weight_that_reaches_beyond_its_bytes(members):
    members.weights["linear.bias"]["tensor_meta"]["storage_offset"] = {"as_int": 1000}
    with pytest.raises(InputError, match="damaged"):
        load_model(members.save())


def test_graph_of_empty_lists_is_refused_before_it_is_parsed(members):
    members["models/model.json"] = b"[" + b"[]," * limits.MAX_GRAPH_CONTAINERS
    with pytest.raises(InputError, match="8,000,000 JSON objects"):
        load_model(members.save())


def test_a_tensor_subclass_is_read_without_running_what_else_it_holds(tmp_path, marking, marker):
    from torchao.quantization import IntxWeightOnlyConfig, quantize_

    net = torch.nn.Sequential(torch.nn.Linear(4, 3)).eval()
    quantize_(net, IntxWeightOnlyConfig())
    program = torch.export.export(net, (torch.ones(2, 4),))
    program.state_dict["0.weight"].extra = marking
    torch.export.save(program, path := tmp_path / "model.pt2")
    assert torch.equal(use(load_model(path).program), net(torch.ones(2, 4)))
    assert not marker.exists()
    torch.export.load(path)
    assert marker.exists()
