"""What a linked program needs of a device, and which devices have it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

from hetq.analysis import fitting
from hetq.backends import devices
from hetq.backends.devices import Profile
from hetq.backends.registry import Adapter
from hetq.link.manifest import Manifest
from hetq.results.needs import CORE, MEMORIES, Holding, Memory, Needs, Port

# A `.pte` is matched with devices before torch is imported.
if TYPE_CHECKING:
    from hetq.analysis.placed import PlacedModel


def used_adapters(now: PlacedModel) -> dict[str, Adapter]:
    """By target, those that have ops."""
    return {part.target: part.region.adapter for part in now.partition.parts}


def needs_of(now: PlacedModel, declared: Manifest, pte_bytes: int) -> Needs:
    silent = (
        now.partition.parts[number].target
        for number, _, _, code in now.calls
        if code and not code.kernels and not (code.estimate and code.estimate.footprint)
    )
    needs = Needs(
        declared.backends,
        declared.kernels,
        tuple(each for each in _holdings(now, declared, pte_bytes) if each.nbytes),
        tuple(dict.fromkeys(silent)),
        *_ports(now, declared),
        devices=(),
    )
    fit = fitting_devices(needs, used_adapters(now), now.plan.device.profile)
    return replace(needs, devices=fit)


def fitting_devices(
    needs: Needs, adapters: Mapping[str, Adapter], own: str | None = None
) -> tuple[str, ...]:
    """Of the known devices, and the user's `own`."""
    profiles = ({own: devices.load_profile(own)} if own else {}) | devices.known()
    return tuple(
        name
        for name, profile in profiles.items()
        if not any(fitting.lacks(profile, adapters))
        and not missing_operators(profile, needs)
        and not any(overflows(profile, needs))
    )


def missing_operators(profile: Profile, needs: Needs) -> dict[str, str]:
    """Each with its library."""
    return {
        name: library
        for library, names in needs.kernels.items()
        for name in names
        if library != CORE and {library, name}.isdisjoint(profile.kernels)
    }


def overflows(profile: Profile, needs: Needs) -> Iterator[tuple[Memory, int]]:
    """The memories that are too small, each with its size. The arena may go in either RAM."""
    sizes = {memory: getattr(profile.memory, f"{memory}_bytes") for memory in MEMORIES}
    spare = (sizes["dram"] or 0) - needs.bytes_in("dram")
    movable = any(h.use == "arena" and h.memory == "sram" for h in needs.holdings)
    moved = needs.arena_bytes if movable and needs.arena_bytes <= spare else 0
    for memory, size in sizes.items():
        if size is not None and needs.bytes_in(memory) - moved * (memory == "sram") > size:
            yield memory, size


def _holdings(now: PlacedModel, declared: Manifest, pte_bytes: int) -> Iterator[Holding]:
    """Delegates run one at a time, so they share one scratch and one cache.

    The arena lies where the NPU keeps its tensors, and the whole `.pte` where it reads its weights.
    """
    codes = [code for *_, code in now.calls if code and not code.kernels]
    stated = [code.estimate and code.estimate.footprint for code in codes]
    footprints = list(filter(None, stated))
    small = fitting.microcontroller(now.plan, used_adapters(now))
    working = _scarcest([f.scratch_memory for f in footprints] or ["sram" if small else "dram"])
    stored = _scarcest([f.weight_memory for f in footprints] or ["flash" if small else "dram"])
    yield Holding("arena", working, declared.arena_bytes)
    for memory in MEMORIES:
        sizes = (f.scratch_bytes for f in footprints if f.scratch_memory == memory)
        yield Holding("scratch", memory, max(sizes, default=0))
    yield Holding("cache", "sram", max((f.cache_bytes for f in footprints), default=0))
    own = (f.weight_bytes if f else code.nbytes for code, f in zip(codes, stated, strict=True))
    # Delegates that have the same weights store them once.
    weights = min(declared.constant_bytes + sum(own), pte_bytes)
    yield Holding("weights", stored, weights)
    yield Holding("code", stored, pte_bytes - weights)


def _scarcest(memories: Sequence[Memory]) -> Memory:
    return min(memories, key=list(MEMORIES).index)


def _ports(now: PlacedModel, declared: Manifest) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    ends, inputs, outputs = now.ends, list[Port](), list[Port]()
    numbers = count() if len(now.model.outputs) > 1 else None
    for method, model in now.model.each.items():
        taken, given = declared.ports[method]
        for port, name in zip(taken, model.inputs, strict=True):
            inputs.append(replace(port, name=name, qparams=ends.get(name)))
        first = len(given) - len(model.outputs)
        written = (name for name in model.writes if name in model.inputs)
        outputs += [replace(p, name=n) for p, n in zip(given[:first], written, strict=True)]
        for port, output in zip(given[first:], model.outputs, strict=True):
            name = f"output_{next(numbers)}" if numbers else "output"
            outputs.append(replace(port, name=name, qparams=ends.get(getattr(output, "name", ""))))
    return tuple(inputs), tuple(outputs)
