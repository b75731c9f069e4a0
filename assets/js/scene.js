// One pane's tables, and where things are in them. Boxes are placed relative to their frame.

export const HEADER = 28;
const TOGGLE = 26;
/** How far a boundary's pill reaches from the end of its wire. */
const PILL = { side: 21, up: 18 };

export class Scene {
  constructor(store, pane) {
    for (const name of ["frames", "paint", "selected", "found", "corrected", "rejected"]) {
      this[name] = store.table(`${pane}/${name}`);
    }
  }

  get root() {
    return this.frames.get("");
  }

  /** The rectangle around everything, once there is something. */
  get all() {
    return this.root && { x: 0, y: 0, width: this.root.width, height: this.root.height };
  }

  /** The box at a point. Of an open group, only its title counts. */
  hit(x, y, frame = this.root) {
    for (const box of frame?.boxes ?? []) {
      const [left, top] = [x - box.x, y - box.y];
      if (left < 0 || top < 0 || left > box.width || top > box.height) continue;
      const inner = this.frames.get(box.id);
      if (inner && top > HEADER) return this.hit(left, top, inner);
      return { box, onToggle: box.kind === "group" && left < TOGGLE && top < HEADER };
    }
    return null;
  }

  /** The tensor whose boundary's pill is at a point. */
  boundaryAt(x, y, frame = this.root) {
    for (const { to, end, tensor } of frame?.wires ?? []) {
      if (!this.paint.get(to)?.boundaries?.[tensor]) continue;
      if (Math.abs(x - end[0]) < PILL.side && y < end[1] && y > end[1] - PILL.up) return tensor;
    }
    const around = frame?.boxes.find(
      (box) => x > box.x && y > box.y && x < box.x + box.width && y < box.y + box.height,
    );
    const inner = around && this.frames.get(around.id);
    return inner ? this.boundaryAt(x - around.x, y - around.y, inner) : null;
  }

  locate(id, frame = this.root, x = 0, y = 0) {
    for (const box of frame?.boxes ?? []) {
      const rect = { x: x + box.x, y: y + box.y, width: box.width, height: box.height };
      if (box.id === id) return rect;
      const inner = this.frames.get(box.id);
      const found = inner && this.locate(id, inner, rect.x, rect.y);
      if (found) return found;
    }
    return null;
  }
}
