// A canvas with a camera and a minimap. It draws a scene, and knows nothing of the server.

import { drawScene, readTheme } from "./draw.js";
import { CanvasPen, SvgPen } from "./pens.js";

/** What a fitted graph leaves free: the pane's bar, and the wires that wrap between columns. */
const MARGIN = { top: 76, side: 22, bottom: 34 };
const MINIMAP = { width: 148, height: 104, delay: 120 };
const LARGEST_ZOOM = 3;
const GLIDE_MS = 220;

export class Viewport extends EventTarget {
  /** Where the scene's origin is on the canvas, in pixels. */
  camera = { x: 0, y: 0, zoom: 1 };
  hovered = null;
  /** The polygon that is being drawn, in the scene's coordinates. */
  outline = null;
  /** A box that is about to open or close, and where it was in the window. */
  anchor = null;
  #width = 0;
  #height = 0;
  #queued = false;
  #glide = null;
  #theme = null;
  #thumbnail = null;
  #thumbnailTimer;

  constructor(canvas, minimap, scene) {
    super();
    Object.assign(this, { canvas, minimap, scene });
    new ResizeObserver(() => {
      const { all } = scene;
      const wasWhole = all && contains(this.sight, all);
      [this.#width, this.#height] = [canvas.clientWidth, canvas.clientHeight];
      if (!this.#width) return;
      if (wasWhole && !contains(this.sight, all)) this.look(all);
      this.dispatchEvent(new Event("resize"));
      this.#draw();
    }).observe(canvas);
  }

  get room() {
    const width = this.canvas.clientWidth - 2 * MARGIN.side;
    const height = this.canvas.clientHeight - MARGIN.top - MARGIN.bottom;
    return [Math.max(width, 50), Math.max(height, 50)];
  }

  get sight() {
    const { x, y, zoom } = this.camera;
    return { x: -x / zoom, y: -y / zoom, width: this.#width / zoom, height: this.#height / zoom };
  }

  toScene({ clientX, clientY }) {
    const { left, top } = this.canvas.getBoundingClientRect();
    const { x, y, zoom } = this.camera;
    return [(clientX - left - x) / zoom, (clientY - top - y) / zoom];
  }

  /** Where a box is in the window, or null if it is inside a closed group. */
  locate(id) {
    const rect = this.scene.locate(id);
    if (!rect) return null;
    const { left, top } = this.canvas.getBoundingClientRect();
    const { x, y, zoom } = this.camera;
    const [width, height] = [rect.width * zoom, rect.height * zoom];
    return { x: left + x + rect.x * zoom, y: top + y + rect.y * zoom, width, height };
  }

  pan(dx, dy) {
    this.#move({ ...this.camera, x: this.camera.x + dx, y: this.camera.y + dy });
  }

  /** Keeps the title of a group that was just opened or closed under the pointer. */
  holdAnchor() {
    const [was, now] = [this.anchor?.was, this.locate(this.anchor?.id)];
    if (was && now) this.pan(was.x - now.x, was.y - now.y);
    this.anchor = null;
  }

  zoomBy(factor, [x, y] = centre(this.sight)) {
    const { root } = this.scene;
    if (!root) return;
    const least = Math.min(this.#zoomFor(root) / 2, this.camera.zoom);
    const zoom = Math.min(Math.max(this.camera.zoom * factor, least), LARGEST_ZOOM);
    const shrink = this.camera.zoom - zoom;
    this.#move({ x: this.camera.x + x * shrink, y: this.camera.y + y * shrink, zoom });
  }

  centreOn(x, y) {
    const { zoom } = this.camera;
    this.#move({ x: this.#width / 2 - x * zoom, y: this.#height / 2 - y * zoom, zoom });
  }

  /** Shows a rectangle. `gently` leaves the camera alone if the rectangle is in sight. */
  look(rect, { glide = false, gently = false, least = 0 } = {}) {
    if (!this.scene.root || (gently && contains(this.sight, rect))) return;
    const fitting = this.#zoomFor(rect);
    const zoom = Math.max(Math.min(fitting, gently ? this.camera.zoom : 1), least);
    const [width, height] = this.room;
    const { root } = this.scene;
    const to = {
      x: MARGIN.side + offset(rect.x * zoom, rect.width * zoom, root.width * zoom, width),
      y: MARGIN.top + offset(rect.y * zoom, rect.height * zoom, root.height * zoom, height),
      zoom,
    };
    if (!glide || matchMedia("(prefers-reduced-motion)").matches) return this.#move(to);
    this.#glide = { from: this.camera, to, start: performance.now() };
    this.redraw();
  }

  /** Call when the scene or the theme has changed, and not only the camera. */
  refresh() {
    this.#theme = null;
    // The minimap draws the whole scene, so it lets the canvas go first.
    clearTimeout(this.#thumbnailTimer);
    this.#thumbnailTimer = setTimeout(() => {
      this.#thumbnail = null;
      if (!this.minimap.hidden) this.#drawMinimap(readTheme(this.canvas));
    }, MINIMAP.delay);
    this.redraw();
  }

  redraw() {
    if (this.#queued) return;
    this.#queued = true;
    requestAnimationFrame(() => {
      this.#queued = false;
      this.#draw();
    });
  }

  /** The whole graph as it is opened and coloured now. */
  async picture(format) {
    const { root } = this.scene;
    const theme = readTheme(this.canvas);
    const all = { x: -30, y: -70, width: root.width + 130, height: root.height + 130 };
    const draw = (pen, zoom) => {
      pen.rect(all.x, all.y, all.width, all.height, 0, { fill: theme.canvas });
      drawScene(pen, this.scene, theme, zoom, all);
    };
    if (format === "svg") {
      const pen = new SvgPen(all);
      draw(pen, 1);
      return new Blob([new XMLSerializer().serializeToString(pen.svg)], { type: "image/svg+xml" });
    }
    const scale = Math.min(2, 8000 / Math.max(all.width, all.height));
    const image = new OffscreenCanvas(all.width * scale, all.height * scale);
    const context = image.getContext("2d");
    context.setTransform(scale, 0, 0, scale, -all.x * scale, -all.y * scale);
    draw(new CanvasPen(context), Math.min(scale, 1));
    return image.convertToBlob();
  }

  #zoomFor(rect) {
    const [width, height] = this.room;
    return Math.min(width / rect.width, height / rect.height, 1);
  }

  #move(camera) {
    this.#glide = null;
    this.camera = camera;
    this.redraw();
  }

  #advance() {
    const { from, to, start } = this.#glide;
    const time = Math.min((performance.now() - start) / GLIDE_MS, 1);
    const mix = (key) => from[key] + (to[key] - from[key]) * (1 - (1 - time) ** 3);
    this.camera = { x: mix("x"), y: mix("y"), zoom: mix("zoom") };
    if (time < 1) this.redraw();
    else this.#glide = null;
  }

  #draw() {
    if (this.#glide) this.#advance();
    if (!this.#width) return;
    const theme = (this.#theme ??= readTheme(this.canvas));
    const context = prepare(this.canvas, this.#width, this.#height, theme.canvas);
    const { x, y, zoom } = this.camera;
    context.transform(zoom, 0, 0, zoom, x, y);
    const pen = new CanvasPen(context);
    drawScene(pen, this.scene, theme, zoom, this.sight, this.hovered);
    if (this.outline) {
      const path = `M${this.outline.join("L")}Z`;
      pen.path(path, { fill: theme.accent, alpha: 0.08 });
      pen.path(path, { stroke: theme.accent, width: 1 / zoom });
    }
    this.#drawMinimap(theme);
    if (!this.#glide) this.dispatchEvent(new Event("painted"));
  }

  #drawMinimap(theme) {
    const { all } = this.scene;
    this.minimap.hidden = !all || contains(this.sight, all);
    if (this.minimap.hidden) return;
    const { width, height } = MINIMAP;
    const scale = Math.min((width - 12) / all.width, (height - 12) / all.height);
    const [left, top] = [(width - all.width * scale) / 2, (height - all.height * scale) / 2];
    this.fromMinimap = (x, y) => [(x - left) / scale, (y - top) / scale];
    if (!this.#thumbnail) {
      this.#thumbnail = new OffscreenCanvas(1, 1);
      const small = prepare(this.#thumbnail, width, height, theme.surface);
      small.transform(scale, 0, 0, scale, left, top);
      drawScene(new CanvasPen(small), this.scene, theme, Math.min(scale, 0.15), all);
    }
    const context = prepare(this.minimap, width, height, theme.surface);
    context.drawImage(this.#thumbnail, 0, 0, width, height);
    const { sight } = this;
    const size = [Math.max(sight.width * scale, 4), Math.max(sight.height * scale, 4)];
    const frame = [left + sight.x * scale, top + sight.y * scale, ...size, 2];
    const pen = new CanvasPen(context);
    pen.rect(...frame, { fill: theme.accent, alpha: 0.1 });
    pen.rect(...frame, { stroke: theme.accent });
  }
}

/** A cleared context that counts in CSS pixels. */
function prepare(canvas, width, height, background) {
  const ratio = devicePixelRatio;
  const [across, down] = [Math.round(width * ratio), Math.round(height * ratio)];
  if (canvas.width !== across || canvas.height !== down) {
    Object.assign(canvas, { width: across, height: down });
  }
  const context = canvas.getContext("2d", { alpha: false });
  context.setTransform(ratio, 0, 0, ratio, 0, 0);
  context.globalAlpha = 1;
  context.fillStyle = background;
  context.fillRect(0, 0, width + 1, height + 1);
  return context;
}

/** Along one axis: centres a span in `room`, but leaves no void past the ends of the whole. */
function offset(start, length, whole, room) {
  if (whole <= room) return (room - whole) / 2;
  return Math.min(Math.max(Math.max(room - length, 0) / 2 - start, room - whole), 0);
}

function centre({ x, y, width, height }) {
  return [x + width / 2, y + height / 2];
}

function contains(outer, inner) {
  return (
    inner.x >= outer.x &&
    inner.y >= outer.y &&
    inner.x + inner.width <= outer.x + outer.width &&
    inner.y + inner.height <= outer.y + outer.height
  );
}
