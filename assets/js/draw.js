// Draws a scene with a pen. Detail follows zoom, and only what is in sight is visited.

import { measure } from "./pens.js";
import { HEADER } from "./scene.js";

const SMALL_TEXT_ZOOM = 0.5;
const SHAPES_ZOOM = 0.29;
const WIRES_ZOOM = 0.12;
/** An open group smaller than this many pixels across is drawn as one block. */
const SMALLEST_FRAME = 16;
const THEME = "canvas surface frame line wire ink muted accent warn bad".split(" ");

export function readTheme(element) {
  const style = getComputedStyle(element);
  return Object.fromEntries(THEME.map((name) => [name, style.getPropertyValue(`--${name}`)]));
}

/** `sight` is the rectangle to draw, in the scene's coordinates. */
export function drawScene(pen, scene, theme, zoom, sight, hovered) {
  // Without a GPU, a line of at most one pixel is drawn several times faster than a wider one.
  const thin = (width) => Math.max(width, 0.99 / zoom);
  const context = { pen, scene, theme, zoom, hovered, thin, ground: theme.canvas };
  if (scene.root) drawFrame(context, scene.root, sight);
}

function drawFrame(context, frame, sight) {
  const { pen, scene, zoom } = context;
  const margin = 40;
  const visible = frame.boxes.filter(
    (box) =>
      box.x < sight.x + sight.width + margin &&
      box.y < sight.y + sight.height + margin &&
      box.x + box.width > sight.x - margin &&
      box.y + box.height > sight.y - margin,
  );
  if (zoom > WIRES_ZOOM || frame === scene.root) drawWires(context, frame);
  for (const box of visible) {
    const inner = scene.frames.get(box.id);
    const paint = scene.paint.get(box.id) ?? {};
    const open = inner && Math.min(box.width, box.height) * zoom > SMALLEST_FRAME;
    if (!open && (zoom < SHAPES_ZOOM || inner)) {
      drawBlock(context, box, paint);
      continue;
    }
    pen.within(box.x, box.y, () => {
      if (open) {
        const { canvas, frame: shaded } = context.theme;
        const nested = { ...context, ground: context.ground === canvas ? shaded : canvas };
        drawGroupBack(nested, box);
        drawFrame(nested, inner, { ...sight, x: sight.x - box.x, y: sight.y - box.y });
        drawGroupTitle(nested, box, paint);
      } else {
        drawBox(context, box, paint);
      }
      drawMarks(context, box, open);
      if (paint.moved && !open) drawWarning(context, box, paint.moved);
    });
  }
  if (zoom >= SHAPES_ZOOM) drawWireEnds(context, frame, new Set(visible.map((box) => box.id)));
}

function drawWires({ pen, scene, theme, hovered, thin }, frame) {
  frame.allWires ??= frame.wires.map((wire) => wire.path).join("");
  pen.path(frame.allWires, { stroke: theme.wire, width: thin(1) });
  for (const wire of frame.wires) {
    const touched = hovered && [wire.tensor, wire.from, wire.to].includes(hovered);
    if (touched || (scene.selected.size < 12 && scene.selected.has(wire.tensor))) {
      pen.path(wire.path, { stroke: theme.accent, width: thin(1.6) });
    }
  }
}

function drawWireEnds(context, frame, visible) {
  const { pen, scene, theme, zoom } = context;
  const taken = frame.boxes.filter((box) => visible.has(box.id));
  for (const wire of frame.wires.filter(({ to }) => visible.has(to))) {
    const { boundaries, linked } = scene.paint.get(wire.to) ?? {};
    const pill = boundaries?.[wire.tensor];
    const [x, y] = wire.end;
    if (!pill) {
      pen.within(x, y, () => pen.path("M0 0l-3.2-5.5h6.4z", { fill: theme.wire }));
      continue;
    }
    const width = measure(pill, 10, 600) + 12;
    const [fill, ink] = linked ? [theme.ink, theme.canvas] : [theme.canvas, theme.muted];
    const outline = linked ? {} : { stroke: ink, dash: [3, 2] };
    taken.push({ x: x - width / 2, y: y - 16, width, height: 14 });
    pen.rect(x - width / 2, y - 16, width, 14, 7, { fill, ...outline });
    if (zoom > SMALL_TEXT_ZOOM) {
      pen.text(pill, x, y - 5.8, { size: 10, weight: 600, fill: ink, align: "center" });
    }
  }
  for (const wire of zoom > SMALL_TEXT_ZOOM ? frame.wires : []) {
    if (wire.label && visible.has(wire.from)) drawShape(context, wire, taken);
  }
}

/** A shape goes whole beside its wire, in the first place that is free, or else not at all. */
function drawShape({ pen, theme, ground }, { label, start: [x, y], side }, taken) {
  const width = measure(label, 10);
  const at = (gap, way) => ({ x: x + (way > 0 ? gap : -gap - width), y: y + 4, width, height: 10 });
  const places = [6, 26].flatMap((gap) => [at(gap, side), at(gap, -side)]);
  const place = places.find((each) => !taken.some((other) => overlap(each, other)));
  if (!place) return;
  taken.push(place);
  pen.rect(place.x - 1, place.y, width + 2, 11, 0, { fill: ground, alpha: 0.9 });
  pen.text(label, place.x, y + 13, { size: 10, fill: theme.muted });
}

function overlap(one, other) {
  const across = one.x < other.x + other.width + 3 && other.x < one.x + one.width + 3;
  return across && one.y < other.y + other.height && other.y < one.y + one.height;
}

/** From afar, a box is its colours alone. */
function drawBlock({ pen, scene, theme, zoom }, box, paint) {
  const { x, y, width } = box;
  const height = Math.max(box.height, 1 / zoom);
  const marks = [
    [scene.rejected.has(box.id), theme.bad],
    [scene.selected.has(box.id) || scene.found.has(box.id), theme.accent],
  ];
  const halo = marks.find(([marked]) => marked)?.[1];
  const reach = 1.5 / zoom;
  if (halo) {
    pen.rect(x - reach, y - reach, width + 2 * reach, height + 2 * reach, 0, { fill: halo });
  }
  let left = x;
  for (const [fill, share] of paint.mix ?? [[paint.colour ?? theme.wire, 1]]) {
    pen.rect(left, y, width * share, height, 0, { fill, alpha: paint.predicted ? 0.4 : 0.8 });
    left += width * share;
  }
  if (paint.moved) pen.rect(x + width - reach, y, 2 * reach, 2 * reach, 0, { fill: theme.ink });
}

function drawBox(context, box, paint) {
  const { pen, theme, zoom, thin } = context;
  const { width, height, kind } = box;
  const radius = kind === "terminal" || kind === "boundary" ? height / 2 : 7;
  const stroke = paint.colour ?? (kind === "boundary" ? theme.ink : theme.wire);
  if (kind === "group") {
    pen.rect(5, -3.5, width - 10, 12, 5, { fill: theme.surface, stroke, alpha: 0.5 });
  }
  pen.rect(0, 0, width, height, radius, { fill: theme.surface });
  if (paint.colour) {
    const alpha = (zoom > SMALL_TEXT_ZOOM ? 0.15 : 0.35) * (paint.predicted ? 0.4 : 1);
    pen.rect(0, 0, width, height, radius, { fill: paint.colour, alpha });
  }
  if (paint.moved && kind !== "group") {
    pen.path(hatching(width, height), { stroke: theme.ink, alpha: 0.13, width: 2 });
  }
  const dash = paint.predicted ? [5, 4] : undefined;
  pen.rect(0, 0, width, height, radius, { stroke, width: thin(dash ? 1.2 : 1), dash });
  if (paint.mix) drawMix(pen, paint.mix, 10, height - 9, width - 20);
  if (zoom > SMALL_TEXT_ZOOM) drawWords(context, box, paint);
  else drawLargeTitle(context, box);
}

function drawWords({ pen, theme }, box, paint) {
  const { width, kind } = box;
  const title = { size: 13, weight: 600, fill: theme.ink };
  const detail = { size: 11, fill: theme.muted, room: width - 20 };
  if (box.stubs) {
    pen.path("M12 0v-7m2.5-2.5a2.5 2.5 0 1 0-5 0a2.5 2.5 0 1 0 5 0", { stroke: theme.wire });
    pen.text(box.stubs, 19, -6.5, { size: 9, fill: theme.muted, room: width / 2 - 44 });
  }
  if (kind === "terminal") {
    const style = { ...title, size: 12, weight: 500, align: "center", room: width - 16 };
    return pen.text(box.title, width / 2, 18, style);
  }
  if (kind === "boundary") {
    pen.text(box.title, 12, 16, { ...title, size: 12 });
    return pen.text(box.subtitle, width - 11, 16, { ...detail, align: "end", room: width - 42 });
  }
  const left = kind === "group" ? 24 : 10;
  const note = paint.note ?? "";
  const noteRoom = Math.min(measure(note, 10.5, 500), 60);
  pen.text(box.title, left, 18, { ...title, room: width - left - 14 - noteRoom });
  const noteStyle = { ...detail, size: 10.5, weight: 500, align: "end" };
  if (note) pen.text(note, width - 10, 18, { ...noteStyle, room: 60 });
  if (box.repeats) {
    pen.text(box.repeats, width - 10, 33, noteStyle);
    detail.room -= measure(box.repeats, 10.5, 500) + 6;
  }
  pen.text(box.subtitle, 10, 33, detail);
  if (kind === "group") pen.path("M12 9.5l4 4-4 4", { stroke: theme.muted, width: 1.5 });
  if (box.badge) {
    const room = Math.min(measure(box.badge, 10), width - 24);
    pen.rect(7, 39, room + 10, 14, 4, { fill: theme.surface, alpha: 0.85 });
    pen.text(box.badge, 12, 49.5, { size: 10, fill: theme.ink, room });
  }
}

function drawLargeTitle({ pen, theme, zoom }, { title, width, height }) {
  const filling = (width - 14) / measure(title, 1, 600);
  const size = Math.min(height * 0.6, 10 / zoom, Math.max(19, filling));
  if (size * zoom < 5.5) return;
  const style = { size, weight: 600, fill: theme.ink, align: "center", room: width - 10 };
  pen.text(title, width / 2, height / 2 + size * 0.3, style);
}

function drawGroupBack({ pen, theme, thin, zoom, ground }, { width, height }) {
  const radius = zoom < SHAPES_ZOOM ? 0 : 10;
  const stroke = zoom > WIRES_ZOOM ? theme.line : undefined;
  pen.rect(0, 0, width, height, radius, { fill: ground, stroke, width: thin(1) });
}

function drawGroupTitle({ pen, theme, zoom, ground }, box, paint) {
  const size = Math.min(Math.max(12, 9.5 / zoom), 34);
  if (size * zoom < 6) return;
  const room = Math.min(measure(box.title, size, 600), box.width - 36);
  const baseline = Math.max(HEADER / 2 + size * 0.36, 6 + size * 0.9);
  pen.rect(20, baseline - size, room + 8, size * 1.35, 4, { fill: ground, alpha: 0.9 });
  pen.path("M10 12l4 4 4-4", { stroke: theme.muted, width: 1.5 });
  pen.text(box.title, 24, baseline, { size, weight: 600, fill: theme.ink, room });
  if (zoom > SMALL_TEXT_ZOOM && box.repeats && room + 64 < box.width) {
    const style = { size: 10.5, weight: 500, fill: theme.muted, align: "end" };
    const width = measure(box.repeats, style.size, style.weight) + 4;
    pen.rect(box.width - 8 - width, baseline - 11, width, 14, 4, { fill: ground, alpha: 0.9 });
    pen.text(box.repeats, box.width - 10, baseline, style);
  }
  if (paint.mix && zoom <= SMALL_TEXT_ZOOM) drawMix(pen, paint.mix, 10, 0, box.width - 20);
}

function drawMix(pen, mix, x, y, width) {
  for (const [fill, share] of mix) {
    pen.rect(x, y, Math.max(width * share - 1, 2), 3.5, 1.5, { fill });
    x += width * share;
  }
}

function drawWarning({ pen, theme }, box, count) {
  pen.within(box.width - 4, 0, () => {
    if (box.kind === "group") {
      const width = measure(`${count}`, 10, 600) + 8;
      pen.rect(-width - 7, -7, width + 6, 14, 7, { fill: theme.ink });
      pen.text(`${count}`, -width - 2, 3.5, { size: 10, weight: 600, fill: theme.canvas });
    }
    pen.path("M0-10L10 7.5H-10Z", { fill: theme.warn, stroke: theme.canvas, width: 1.5 });
    pen.path("M0-4v5.5M0 3.2v2", { stroke: "#1a1a1a", width: 1.8 });
  });
}

function drawMarks({ pen, scene, theme, hovered, zoom }, { id, kind, width, height }, open) {
  const round = kind === "terminal" || kind === "boundary";
  const ring = (gap, style) => {
    const radius = (round ? height / 2 : open ? 10 : 7) + gap;
    pen.rect(-gap, -gap, width + 2 * gap, height + 2 * gap, radius, style);
  };
  const bold = Math.max(2, 1.5 / zoom);
  const selected = scene.selected.get(id);
  if (!open && scene.found.has(id)) ring(4, { stroke: theme.warn, width: 3 * bold, alpha: 0.55 });
  if (!open && scene.corrected.has(id)) ring(6, { stroke: theme.bad, width: bold, dash: [2, 3] });
  if (selected === "all") ring(open ? 0 : 2.5, { stroke: theme.accent, width: bold });
  else if (selected && !open) ring(2.5, { stroke: theme.accent, width: bold, dash: [3, 3] });
  else if (id === hovered) ring(open ? 0 : 2, { stroke: theme.accent, width: bold, alpha: 0.4 });
  if (!open && scene.rejected.has(id)) {
    ring(2.5, { fill: theme.bad, alpha: 0.2 });
    ring(2.5, { stroke: theme.bad, width: bold * 1.3 });
    pen.rect(-9, -9, 18, 18, 9, { fill: theme.bad });
    pen.path("M-3.5-3.5l7 7m0-7l-7 7", { stroke: "#fff", width: 1.8 });
  }
}

function hatching(width, height) {
  const lines = [];
  for (let x = 10; x < width + height - 6; x += 9) {
    const [top, bottom] = [Math.min(x, width), Math.max(x - height, 0)];
    lines.push(`M${top} ${x - top}L${bottom} ${x - bottom}`);
  }
  return lines.join("");
}
