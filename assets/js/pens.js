// Two pens with the same methods, so that the screen and an exported SVG share all drawing code.

export const FONT = "Inter, system-ui, -apple-system, 'Segoe UI', sans-serif";
const MOST_CACHED = 20000;
const ruler = new OffscreenCanvas(1, 1).getContext("2d");

function cached(cache, key, make) {
  if (!cache.has(key)) {
    if (cache.size > MOST_CACHED) cache.clear();
    cache.set(key, make());
  }
  return cache.get(key);
}

const widths = new Map();
export function measure(text, size, weight = 400) {
  const atHundred = cached(widths, `${weight} ${text}`, () => {
    ruler.font = `${weight} 100px ${FONT}`;
    return ruler.measureText(text).width;
  });
  return (atHundred * size) / 100;
}

function shorten(text, { size, weight, room = Infinity }) {
  const width = measure(text, size, weight);
  if (width <= room) return text;
  let length = Math.floor((text.length * room) / width);
  while (length > 0 && measure(`${text.slice(0, length)}…`, size, weight) > room) length -= 1;
  return length > 0 ? `${text.slice(0, length)}…` : "";
}

const paths = new Map();

export class CanvasPen {
  #font;

  constructor(context) {
    this.context = context;
  }

  within(x, y, draw) {
    this.context.translate(x, y);
    draw();
    this.context.translate(-x, -y);
  }

  rect(x, y, width, height, radius, style) {
    const { context } = this;
    if (!radius && !style.stroke) {
      context.globalAlpha = style.alpha ?? 1;
      context.fillStyle = style.fill;
      context.fillRect(x, y, width, height);
      return;
    }
    context.beginPath();
    context.roundRect(x, y, width, height, radius);
    this.#paint(style);
  }

  path(data, style) {
    this.#paint(style, cached(paths, data, () => new Path2D(data)));
  }

  text(text, x, y, style) {
    const { context } = this;
    const font = `${style.weight ?? 400} ${style.size}px ${FONT}`;
    if (font !== this.#font) context.font = this.#font = font;
    context.globalAlpha = 1;
    context.textAlign = style.align ?? "start";
    context.fillStyle = style.fill;
    context.fillText(shorten(text, style), x, y);
  }

  #paint({ fill, stroke, width = 1, dash = [], alpha = 1 }, ...path) {
    const { context } = this;
    context.globalAlpha = alpha;
    if (fill) {
      context.fillStyle = fill;
      context.fill(...path);
    }
    if (stroke) {
      context.strokeStyle = stroke;
      context.lineWidth = width;
      context.setLineDash(dash);
      context.stroke(...path);
    }
  }
}

export class SvgPen {
  #parent;

  constructor({ x, y, width, height }) {
    const viewBox = `${x} ${y} ${width} ${height}`;
    this.svg = this.#parent = this.#add("svg", { viewBox, width, height, "font-family": FONT });
  }

  within(x, y, draw) {
    const outer = this.#parent;
    this.#parent = this.#add("g", { transform: `translate(${x} ${y})` });
    draw();
    this.#parent = outer;
  }

  rect(x, y, width, height, radius, style) {
    this.#add("rect", { x, y, width, height, rx: radius, ...attributes(style) });
  }

  path(d, style) {
    this.#add("path", { d, ...attributes(style) });
  }

  text(text, x, y, style) {
    const { fill, size, weight, align } = style;
    const anchor = align === "center" ? "middle" : align;
    const font = { "font-size": size, "font-weight": weight, "text-anchor": anchor };
    this.#add("text", { x, y, fill, ...font }).textContent = shorten(text, style);
  }

  #add(tag, values) {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(values)) {
      if (value !== undefined) element.setAttribute(name, value);
    }
    this.#parent?.append(element);
    return element;
  }
}

function attributes({ fill = "none", stroke, width, dash, alpha }) {
  return { fill, stroke, "stroke-width": width, "stroke-dasharray": dash?.join(), opacity: alpha };
}
