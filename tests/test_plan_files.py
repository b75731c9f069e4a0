import json

import pytest

from hetq.backends.registry import STARTER_PLAN
from hetq.errors import InputError
from hetq.plan import load_plan, parse_plan
from hetq.plan.files import MAX_BYTES

TEXT = """{
  "version": 1,
  "targets": {"cpü": {"backend": "xnnpack", "options": {"folder": "C:\\\\temp\\\\new"}}},
  "default": "cpü",
  "rules": [{"target": "cpü", "modules": ["layer1"]}],
  "require": {"min_sqnr_db": 25}
}
"""


def test_reads_what_is_written():
    plan = parse_plan(TEXT)
    assert plan.targets["cpü"].options == {"folder": r"C:\temp\new"}
    assert (plan.rules[0].modules, plan.require.min_sqnr_db) == (("layer1",), 25)
    assert parse_plan(STARTER_PLAN.to_json()) == load_plan(STARTER_PLAN.to_dict()) == STARTER_PLAN


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("xnnpack", "XNNPACK").encode(),
        json.dumps(json.loads(TEXT), sort_keys=True).encode(),
    ],
)
def test_as_editors_save_it(tmp_path, content):
    (tmp_path / "plan.json").write_bytes(content)
    assert load_plan(tmp_path / "plan.json") == parse_plan(TEXT)


def test_pasted_text_with_a_byte_order_mark():
    assert parse_plan("\ufeff" + TEXT) == parse_plan(TEXT)


def test_dict_may_hold_tuples_and_targets():
    rules = ({"target": "cpu", "ops": ("add",)},)
    plan = load_plan({"targets": STARTER_PLAN.targets, "default": "cpu", "rules": rules})
    assert (plan.targets, plan.rules[0].ops) == (STARTER_PLAN.targets, ("add",))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"modules"', '"target": "x", "modules"', r"rules\[0\].target: this key is there 2 times"),
        ('"modules"', '"module"', r"rules\[0\].module: unknown key. Did you mean 'modules'"),
        ('"default"', '"Default"', "^plan: Default: unknown key. Did you mean 'default'"),
        ('"backend": "xnnpack", ', "", "targets.cpü.backend: this key is missing"),
        ('"default": "cpü"', '"default": "cpu"', "unknown target 'cpu'. Did you mean 'cpü'"),
        ('["layer1"]', '"layer1"', r'rules\[0\].modules: expected a list, in \[ \], not "layer1"'),
        ('["layer1"]', "[0]", r"modules\[0\]: expected text, in quotes, not 0"),
        ("25", "true", "min_sqnr_db: expected a number, not true"),
        ("25", '"25"', 'min_sqnr_db: expected a number, not "25"'),
        ("25", "NaN", "min_sqnr_db: expected a finite number"),
        ('"version": 1', '"version": 2, "new": 0', "reads version 1, not 2. Upgrade hetq.$"),
        ('"version": 1', '"version": true', "version: expected 1, not true"),
        ("\\\\temp\\\\new", "\\Users", r"line 3 .* write / or \\\\"),
        ("\\\\temp\\\\new", "\\temp\\new", r"options.folder: .* write / or \\\\"),
        ("25}", "25},", "Remove the comma"),
        ('"version"', '// mine\n"version"', "line 2 .* no comments"),
        ('"version"', "“version”", "straight double quotes"),
        ('"folder"', '"deep": ' + "[" * 40 + "]" * 40 + ', "folder"', "nested over 32 levels"),
        (TEXT, "[" * 100_000, "nested over 32 levels"),
        (TEXT, " " * (MAX_BYTES + 1), "over 8 MiB"),
        (TEXT, f"```json\n{TEXT}```", "Remove the ``` lines"),
        (TEXT, "[]", "expected an object"),
        (TEXT, "", "It is empty"),
    ],
    ids=lambda value: value[:20],
)
def test_mistake_is_named_with_its_place(old, new, message):
    with pytest.raises(InputError, match=message):
        parse_plan(TEXT.replace(old, new))


def test_unreadable_sources(tmp_path):
    with pytest.raises(InputError, match="Cannot read the plan"):
        load_plan(tmp_path / "absent.json")
    with pytest.raises(InputError, match="Save it as UTF-8"):
        parse_plan(TEXT.encode("cp1252"))
    with pytest.raises(InputError, match="a set cannot be written as JSON"):
        load_plan({"targets": {"cpu"}})


def test_code_in_a_plan_is_only_text(tmp_path):
    code = f"__import__('os').mkdir({str(tmp_path / 'marker')!r})"
    plan = parse_plan(TEXT.replace('"layer1"', json.dumps(code)))
    assert plan.rules[0].modules == (code,)
    assert not (tmp_path / "marker").exists()
