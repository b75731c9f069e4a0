"""The part of a picture that no edit changes: the boxes, their text and the wires."""

from collections.abc import Iterator
from string import digits
from typing import Any

from hetq.graph.bodies import SEPARATOR
from hetq.graph.folding import QDQ
from hetq.graph.hierarchy import CONSTANTS, Item
from hetq.graph.layout import Box
from hetq.graph.outline import Frame
from hetq.ui import text
from hetq.ui.canvas.views import View

_LETTER = 7.2
"""The mean width of a title's letter. The canvas cuts what is still too long."""


def measure(view: View, item: Item) -> Box:
    if item.children:
        return Box(184 if len(_title(item, None)) <= 13 else 216, 50)
    node = view.tree.nodes[item.start]
    if node.kind in QDQ:
        return Box(184, 24)
    if node.kind != "op":
        return Box(min(max(96, 8 * round(len(node.name) * _LETTER / 8) + 32), 184), 28)
    width = 168 if len(text.op_name(node.op)) <= 12 else 200
    return Box(width, 58 if node.qparams else 42)


def describe(view: View, frame: Frame) -> dict[str, Any]:
    drawing = frame.drawing
    parts = zip(frame.group.children, frame.boxes, drawing.corners, strict=True)
    return {
        "width": drawing.width,
        "height": drawing.height,
        "boxes": [
            {"id": item.id, "x": x, "y": y, "width": box.width, "height": box.height}
            | _words(view, item, frame.group)
            for item, box, (x, y) in parts
        ],
        "wires": list(_wires(view, frame)),
    }


def _words(view: View, item: Item, parent: Item) -> dict[str, Any]:
    tree = view.tree
    unwired = [tree.nodes[index].name for index in tree.ports(item).stubs]
    stubs = ", ".join(unwired) if len(unwired) < 3 else f"+{len(unwired)} inputs"
    words: dict[str, Any] = {"stubs": stubs} if stubs else {}
    if item.children:
        twins = tree.repeats[item.id]
        detail = [_contents(view, item), text.count(item.size, "op")]
        return words | {
            "kind": "group",
            "title": _title(item, parent),
            "subtitle": " · ".join(filter(None, detail)),
            "repeats": f"×{len(twins)}" if len(twins) > 1 else "",
        }
    node = tree.nodes[item.start]
    grid = text.qparams(node.qparams) if node.qparams else ""
    if node.kind in QDQ:
        title = "q" if node.kind == "quantize" else "dq"
        return words | {"kind": "boundary", "title": title, "subtitle": grid}
    if node.kind != "op":
        return words | {"kind": "terminal", "title": node.name}
    if node.qparams:
        words["badge"] = grid
    return words | {"kind": "op", "title": text.op_name(node.op), "subtitle": _detail(view, item)}


def _title(item: Item, parent: Item | None) -> str:
    """Without a parent, the shortest title that the item can have."""
    if item.type == CONSTANTS:
        return CONSTANTS
    if item.path:
        inner = item.path.removeprefix(f"{parent.path}.") if parent else ""
        return inner if 0 < len(inner) <= 13 and not inner.isdigit() else _tail(item.path)
    first, last = (_tail(_corner(item, side).path) for side in (0, -1))
    if not first or not last:
        return f"ops {item.start}–{item.end - 1}"
    stem = first.rstrip(digits)
    same_list = stem.endswith(".") and last.startswith(stem)
    return f"{first}–{last.removeprefix(stem)}" if same_list else f"{first} … {last}"


def _contents(view: View, item: Item) -> str:
    """A module's type, or what a run repeats, or else its heaviest op."""
    if item.path:
        return item.type
    types = {child.type for child in item.children}
    if len(types) == 1 and (only := types.pop()):
        return f"{len(item.children)} × {only}"
    heaviest = max(view.tree.nodes[item.start : item.end], key=lambda node: node.macs)
    return text.op_name(heaviest.op) if heaviest.macs else ""


def _corner(item: Item, side: int) -> Item:
    """The first or the last named thing in a run."""
    return item if item.path or not item.children else _corner(item.children[side], side)


def _detail(view: View, item: Item) -> str:
    """An op that is all of its module goes by the module's name."""
    node = view.tree.nodes[item.start]
    around = view.tree.nodes[max(item.start - 1, 0) : item.end + 1]
    if SEPARATOR in node.name:
        return node.name.rpartition(SEPARATOR)[2]
    depth = len(node.scope)
    alone = depth and sum(other.scope[:depth] == node.scope for other in around) == 1
    name = _tail(node.module) if alone else node.origin or node.name
    weight = max(node.weights, key=lambda tensor: tensor.numel, default=None)
    return f"{name} · {text.shape(weight.shape)}" if weight else name


def _tail(path: str) -> str:
    """The end of a path. An index alone says nothing, so it keeps the name before it."""
    parts = path.split(".")
    return ".".join(parts[-2:] if parts[-1].isdigit() else parts[-1:])


def _wires(view: View, frame: Frame) -> Iterator[dict[str, Any]]:
    children, labelled = frame.group.children, set()
    for link, wire in zip(frame.links, frame.drawing.wires, strict=True):
        node = view.tree.nodes[frame.tensors[link.tensor]]
        scene: dict[str, Any] = {"path": wire.path, "tensor": node.name}
        if link.tail >= 0 and link.tail_x is None:
            scene |= {"from": children[link.tail].id, "start": wire.start}
            if link.tail not in labelled and node.outputs:
                labelled.add(link.tail)
                more = len(node.outputs) + len(view.tree.ports(children[link.tail]).exits) - 2
                scene["label"] = text.tensor(node.outputs[0]) + (f" +{more}" if more else "")
                scene["side"] = wire.side
        if link.head >= 0 and link.head_x is None:
            scene |= {"to": children[link.head].id, "end": wire.end}
        yield scene
