"""The dialog that adds, configures and removes a target."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hetq.backends import registry
from hetq.errors import InputError
from hetq.plan import Plan, Require, Target, load_plan
from hetq.plan.schema import Speed
from hetq.ui.gestures.forms import (
    checked,
    errors_in_dialog,
    typed_figures,
)
from hetq.ui.gestures.registry import gesture
from hetq.ui.session.tab import Dialog, Tab

_OPTION = "option:"


@dataclass(frozen=True, slots=True)
class OptionField:
    name: str
    title: str
    help: str
    value: str
    default: str
    choices: tuple[str, ...]
    suggestions: tuple[str, ...]


@gesture
def target_dialog(tab: Tab, target: str | None = None) -> None:
    plan = tab.now.plan
    if target is None:
        names = (f"target_{number}" for number in range(len(plan.targets) + 1, 1000))
        name = next(name for name in names if name not in plan.targets)
        settings = Target(backend=plan.targets[plan.default].backend)
    else:
        name, settings = target, plan.target(target)
    tab.drafts.drop("target")
    tab.dialog = _target_form(target, name, settings, target == plan.default)


@gesture
def target_draft(tab: Tab, fields: dict[str, str]) -> None:
    """Another backend has other schemes and options. What was typed for each is in its draft."""
    saved = tab.now.plan.targets.get(_editing(tab) or "")
    other = Target(backend=fields["backend"], speed=saved.speed if saved else None)
    target = saved if saved and saved.backend == other.backend else other
    tab.dialog = _target_form(_editing(tab), fields["name"], target, "default" in fields)


@gesture
def save_target(tab: Tab, fields: dict[str, str]) -> None:
    old, name = _editing(tab), fields["name"].strip()

    def saved(plan: Plan) -> Plan:
        if old is not None and old not in plan.targets:
            raise InputError(f"{old} was removed or renamed meanwhile, so nothing was saved.")
        if not name:
            raise InputError("Name: it must be filled in.")
        if name != old and name in plan.targets:
            raise InputError(f"There is already a target named {name!r}.")
        return _with_target(plan, old, name, _typed_target(fields), default="default" in fields)

    with errors_in_dialog(tab):
        tab.studio.edit(f"{'Change' if old else 'Add'} {name}", saved)
        tab.dialog = None


@gesture
def remove_target(tab: Tab, target: str) -> None:
    """Its rules go with it, so its ops return to where they were before."""

    def removed(plan: Plan) -> Plan:
        if target == plan.default:
            raise InputError("Make another target the default first.")
        rest = {
            "targets": {name: each for name, each in plan.targets.items() if name != target},
            "rules": tuple(rule for rule in plan.rules if rule.target != target),
            "require": _require(plan, target, None),
        }
        return plan.model_copy(update=rest)

    with errors_in_dialog(tab):
        tab.studio.edit(f"Remove {target}", removed)
        tab.dialog = None


def _typed_target(fields: Mapping[str, str]) -> Target:
    backend = fields["backend"]
    schema = _backend(backend).options
    options = {
        option: _parse(value, _resolve(schema, schema["properties"].get(option, {})))
        for key, value in fields.items()
        if (option := key.removeprefix(_OPTION)) != key and value.strip()
    }
    checked(registry.kind_of(backend).Options, options, _title)
    speed = typed_figures(Speed, fields, "speed:")
    return Target(
        backend=backend, quantization=fields.get("quantization"), options=options, speed=speed
    )


def _title(option: str) -> str:
    return option.replace("_", " ").capitalize()


def _with_target(plan: Plan, old: str | None, name: str, target: object, *, default: bool) -> Plan:
    def renamed(each: str) -> str:
        return name if each == old else each

    return load_plan(
        {
            **plan.to_dict(),
            "targets": {renamed(key): each for key, each in plan.targets.items()} | {name: target},
            "default": name if default else renamed(plan.default),
            "rules": [r.model_copy(update={"target": renamed(r.target)}) for r in plan.rules],
            "require": _require(plan, old, name),
        }
    )


def _require(plan: Plan, old: str | None, new: str | None) -> Require:
    """With a target renamed or, given None, removed."""
    names = (new if each == old else each for each in plan.require.no_fallback)
    return plan.require.model_copy(update={"no_fallback": tuple(filter(None, names))})


def _target_form(editing: str | None, name: str, target: Target, default: bool) -> Dialog:
    backend = _backend(target.backend)
    options = []
    for key, declared in backend.options.get("properties", {}).items():
        schema = _resolve(backend.options, declared)
        choices = [True, False] if schema.get("type") == "boolean" else schema.get("enum", ())
        options.append(
            OptionField(
                name=_OPTION + key,
                title=_title(key),
                help=schema.get("description", ""),
                value=_write(target.options.get(key)),
                default=_write(schema.get("default")),
                choices=tuple(map(_write, choices)),
                suggestions=tuple(map(_write, schema.get("examples", ()))),
            )
        )
    fields = {"editing": editing, "name": name, "target": target, "default": default}
    return Dialog(
        "target", fields | {"backend": backend, "backends": registry.describe(), "options": options}
    )


def _backend(name: str) -> Any:
    for backend in registry.describe():
        if backend.name == name:
            return backend
    raise InputError(f"No backend is named {name!r}.")


def _resolve(root: Mapping[str, Any], schema: Mapping[str, Any]) -> dict[str, Any]:
    """Looks through the references and the `| None` that pydantic writes."""
    kinds = [kind for kind in schema.get("anyOf", ()) if kind.get("type") != "null"]
    flat = {**kinds[0], **schema} if len(kinds) == 1 else dict(schema)
    return root.get("$defs", {}).get(flat.get("$ref", "").rpartition("/")[2], {}) | flat


def _write(value: object) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def _parse(value: str, schema: Mapping[str, Any]) -> Any:
    """What is not JSON stays text, for the backend's own schema to refuse with its reason."""
    if schema.get("type") != "string":
        with suppress(ValueError):
            return json.loads(value, parse_constant=str)
    return value.strip()


def _editing(tab: Tab) -> str | None:
    return tab.dialog.fields.get("editing") if tab.dialog else None
