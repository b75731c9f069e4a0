"""How a plan's targets stand to a device: picking one, and what one lacks."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hetq.backends import registry
from hetq.backends.contract.deploying import deploying
from hetq.backends.devices import Profile, load_profile
from hetq.backends.registry import Adapter
from hetq.errors import InputError
from hetq.plan import PORTABLE, Plan, Target
from hetq.plan.schema import Device


@dataclass(frozen=True, slots=True)
class Lack:
    target: str
    why: str
    """A clause whose subject is the device, such as "has no TOSA backend"."""


def lacks(profile: Profile, adapters: Mapping[str, Adapter]) -> Iterator[Lack]:
    """The targets that the device cannot run, or not together."""
    chosen: dict[tuple[str, str], tuple[str, Any]] = {}
    for target, adapter in adapters.items():
        kind, options = adapter.kind, json.loads(adapter.options)
        if not profile.has(kind.name):
            yield Lack(target, f"has no {kind.title} backend")
            continue
        for key, allowed in profile.choices(kind.name).items():
            if (own := options.get(key)) not in allowed:
                choices = " or ".join(map(json.dumps, allowed))
                yield Lack(target, f"needs the option {key} to be {choices}, not {json.dumps(own)}")
                break
            first, value = chosen.setdefault((kind.name, key), (target, own))
            if value != own:
                yield Lack(target, f"has one {kind.title}, whose {key} is {value} for {first}")
                break


def plan_for(name: str) -> Plan:
    """The device's own targets, with every op on its default one."""
    profile = load_profile(name)
    plan = Plan(targets=profile.targets, default=profile.default, device=Device(profile=name))
    registry.adapters(plan)
    return plan


def on_device(plan: Plan, name: str, language: bool = False) -> Plan:
    """The plan with the device's targets. Each rule goes to the one that is most like its own.

    Static 8 bits ruin a language model, so its CPU targets stay, and an NPU gets 16 bits.
    """
    profile = load_profile(name)
    if language and plan.targets[plan.default].backend in profile.backends:
        on_cpu = {n: t for n, t in plan.targets.items() if registry.kind_of(t.backend).on_cpu}
        targets = {n: registry.widened(t) or t for n, t in profile.targets.items()} | on_cpu
        default = plan.default if plan.default in targets else profile.default
        profile = profile.model_copy(update={"targets": targets, "default": default})
    heirs = {old: _heir(old, target, profile) for old, target in plan.targets.items()}
    strict = tuple(dict.fromkeys(heirs[old] for old in plan.require.no_fallback))
    changes = {
        "targets": profile.targets,
        "default": profile.default,
        "rules": tuple(r.model_copy(update={"target": heirs[r.target]}) for r in plan.rules),
        # The user's figures were those of another device.
        "device": Device(profile=name),
        "require": plan.require.model_copy(update={"no_fallback": strict}),
    }
    return plan.model_copy(update=changes)


def _heir(name: str, target: Target, profile: Profile) -> str:
    def nature(each: Target) -> tuple[bool, bool]:
        kind = registry.kind_of(each.backend)
        return kind.on_cpu, (each.quantization or next(iter(kind.schemes))) == "none"

    on_cpu, in_float = nature(target)

    def likeness(heir: str) -> tuple[bool, ...]:
        its = nature(profile.targets[heir])
        return its[0] == on_cpu, heir == name, its[1] == in_float, heir == profile.default

    return max(profile.targets, key=likeness)


def microcontroller(plan: Plan, used: Mapping[str, Adapter]) -> Adapter | None:
    """The backend of the device's CPU, if that is a microcontroller.

    Without a profile it is one if no other backend in use needs a CPU of another kind.
    """
    if profile := registry.profile_of(plan):
        cpus = (target for target in profile.targets.values() if _is_bare_metal(target.backend))
        return next(map(registry.adapter, cpus), None)
    on_cpu = [each for each in used.values() if each.kind.on_cpu and each.kind.name != PORTABLE]
    return on_cpu[0] if on_cpu and all(deploying(a.kind).bare_metal for a in on_cpu) else None


def _is_bare_metal(backend: str) -> bool:
    """A profile may name a plug-in that is not installed, as long as the plan does not use it."""
    try:
        return deploying(registry.kind_of(backend)).bare_metal
    except InputError:
        return False
