"""The dialogs that take input: opening files, and configuring a target."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from hetq.backends.registry import describe
from hetq.errors import InputError
from hetq.inputs import runs_code
from hetq.plan import Plan, Require, Target, load_plan
from hetq.saving import Sources, is_uploaded, recent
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


def open_dialog(tab: Tab) -> None:
    current = tab.now.sources.absolute().model if tab.now.model else None
    others = [
        (
            saved,
            {
                role: "" if not name or is_uploaded(name) else name
                for role, name in asdict(saved.sources).items()
            },
        )
        for saved in recent()
        if saved.sources.model != current and not is_uploaded(saved.sources.model)
    ]
    tab.dialog = Dialog("open", {"sources": tab.now.sources, "recent": others})


def open_files(tab: Tab, fields: dict[str, str]) -> None:
    """Opens another model, or gives the open one other data or another plan and keeps its edits."""
    model, data, plan, eval_data = (
        typed_path(fields.get(name, "")) for name in ("model", "data", "plan", "eval_data")
    )
    old, sources = tab.now.sources, Sources(model or "", data, plan, eval_data)
    tab.dialog = Dialog("open", {"sources": sources})
    with errors_in_dialog(tab):
        if not model:
            raise InputError("Give the path of a model, or upload one.")
        if runs_code(model) and model not in tab.studio.trusted:
            if fields.get("trust") != model:
                tab.dialog = Dialog("open", {"sources": sources, "confirm": True})
                return
            tab.studio.trusted.add(model)
        if not tab.now.project or model != old.model:
            tab.studio.open(sources)
            tab.dialog = Dialog("open", {"sources": sources, "submitted": True})
            return
        if (data, eval_data) != (old.data, old.eval_data):
            tab.studio.edit(
                "Change the data",
                lambda project: project.set_data(data, eval_data),
                data=data,
                eval_data=eval_data,
            )
        if plan and plan != old.plan:
            tab.studio.edit("Open a plan", lambda project: project.edit(plan), plan=plan)
        elif old.plan and not plan:
            tab.studio.keep(lambda _: None, plan=None)
        tab.dialog = None


def reopen(tab: Tab) -> None:
    tab.studio.open(tab.now.sources, history=False)
    tab.dialog = Dialog("open", {"sources": tab.now.sources, "submitted": True})


def target_dialog(tab: Tab, target: str | None = None) -> None:
    plan = tab.now.plan
    if target is None:
        names = (f"target_{number}" for number in range(len(plan.targets) + 1, 1000))
        name = next(name for name in names if name not in plan.targets)
        settings = Target(backend=plan.targets[plan.default].backend)
    else:
        name, settings = target, plan.target(target)
    tab.dialog = _target_form(target, name, settings, target == plan.default)


def target_draft(tab: Tab, fields: dict[str, str]) -> None:
    """Another backend has other schemes and options."""
    draft = Target(backend=fields["backend"])
    tab.dialog = _target_form(_editing(tab), fields["name"], draft, "default" in fields)


def save_target(tab: Tab, fields: dict[str, str]) -> None:
    old, name, plan = _editing(tab), fields["name"].strip(), tab.now.plan
    schema = _backend(fields["backend"]).options
    options = {
        option: _parse(value, _resolve(schema, schema["properties"].get(option, {})))
        for key, value in fields.items()
        if (option := key.removeprefix(_OPTION)) != key and value.strip()
    }
    target = Target(
        backend=fields["backend"], quantization=fields.get("quantization"), options=options
    )
    tab.dialog = _target_form(old, name, target, "default" in fields)
    with errors_in_dialog(tab):
        speed = typed_numbers(fields, "speed:")
        settings = target.model_dump() | {"speed": speed or None}
        if name != old and name in plan.targets:
            raise InputError(f"There is already a target named {name!r}.")
        changed = _with_target(plan, old, name, settings, default="default" in fields)
        tab.studio.edit(f"{'Change' if old else 'Add'} {name}", lambda p: p.edit(changed))
        tab.dialog = None


def remove_target(tab: Tab, target: str) -> None:
    """Its rules go with it, so its ops return to where they were before."""
    plan = tab.now.plan.to_dict()
    with errors_in_dialog(tab):
        if target == plan["default"]:
            raise InputError("Make another target the default first.")
        plan["targets"].pop(target, None)
        plan["require"] = _require(tab.now.plan, target, None)
        plan["rules"] = [rule for rule in plan.get("rules", ()) if rule["target"] != target]
        tab.studio.edit(f"Remove {target}", lambda project: project.edit(plan))
        tab.dialog = None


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
                title=key.replace("_", " ").capitalize(),
                help=schema.get("description", ""),
                value=_write(target.options.get(key)),
                default=_write(schema.get("default")),
                choices=tuple(map(_write, choices)),
            )
        )
    fields = {"editing": editing, "name": name, "target": target, "default": default}
    return Dialog(
        "target", fields | {"backend": backend, "backends": describe(), "options": options}
    )


def _backend(name: str) -> Any:
    for backend in describe():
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


def typed_path(typed: str) -> str | None:
    """No shell has expanded what is typed in the page."""
    path = typed.strip()
    return (str(Path.home() / path[2:]) if path.startswith("~/") else path) or None


def typed_numbers(fields: Mapping[str, str], prefix: str) -> dict[str, float]:
    """The fields with this prefix that are not empty. The plan's schema judges the values."""
    numbers = {}
    for key, typed in fields.items():
        if (name := key.removeprefix(prefix)) != key and typed.strip():
            try:
                numbers[name] = float(typed)
            except ValueError:
                hint = " Use a point for decimals, and no commas." if "," in typed else ""
                raise InputError(f"{typed.strip()!r} is not a number.{hint}") from None
    return numbers


def _editing(tab: Tab) -> str | None:
    return tab.dialog.fields.get("editing") if tab.dialog else None


@contextmanager
def errors_in_dialog(tab: Tab) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not tab.dialog:
            raise
        tab.dialog = replace(tab.dialog, error=str(error))
