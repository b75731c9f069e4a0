// Turns the mouse on a viewport into camera moves and into gestures for `report`.

const DRAG_PIXELS = 4;

/** `root.dataset.tool` is the tool in hand. `report` takes a command without its pane. */
export function listen(viewport, root, report) {
  const { canvas, minimap, scene } = viewport;
  const hitAt = (event) => scene.hit(...viewport.toScene(event));
  const boundaryAt = (event) => scene.boundaryAt(...viewport.toScene(event));
  let drag = null;

  function toggle(id) {
    viewport.anchor = { id, was: viewport.locate(id) };
    report({ do: "toggle", id });
  }

  function panning() {
    report({ do: "moved" });
    return { move: (event, last) => viewport.pan(event.x - last.x, event.y - last.y) };
  }

  function enclosing(start, lasso) {
    const [x0, y0] = viewport.toScene(start);
    return {
      move(event) {
        const [x, y] = viewport.toScene(event);
        const box = [[x0, y0], [x, y0], [x, y], [x0, y]];
        viewport.outline = lasso ? [...(viewport.outline ?? [[x0, y0]]), [x, y]] : box;
        viewport.redraw();
      },
      end(event) {
        if (event) report({ do: "enclose", polygon: viewport.outline, add: event.shiftKey });
        viewport.outline = null;
        viewport.redraw();
      },
    };
  }

  function carrying(id) {
    const targetAt = ({ x, y }) =>
      document.elementFromPoint(x, y)?.closest("[data-target]")?.dataset.target ?? null;
    let target = null;
    hover(null);
    report({ do: "grab", id });
    root.classList.add("carrying");
    return {
      move(event) {
        const label = root.querySelector(".dragged");
        label?.animate({ translate: `${event.x}px ${event.y}px` }, { fill: "forwards" });
        const over = targetAt(event);
        if (over !== target) report({ do: "hover", target: (target = over) }, false);
      },
      end(event) {
        root.classList.remove("carrying");
        report({ do: "drop", target: event ? targetAt(event) : null }, false);
      },
    };
  }

  function begin({ start, hit }) {
    const { tool } = root.dataset;
    if (start.button !== 0 || tool === "hand" || "space" in root.dataset) return panning();
    if (hit && !start.shiftKey) return carrying(hit.box.id);
    return enclosing(start, tool === "lasso" || start.altKey);
  }

  function click({ start, hit }) {
    const id = hit?.box.id ?? null;
    if (start.button === 2) report({ do: "menu", id, at: [start.x, start.y] });
    else if (start.button !== 0) return;
    else if (boundaryAt(start)) report({ do: "show_boundary", tensor: boundaryAt(start) }, false);
    else if (hit?.onToggle) toggle(id);
    else report({ do: "click", id, add: start.shiftKey || start.ctrlKey || start.metaKey });
  }

  function cancel() {
    drag?.action?.end?.(null);
    drag = null;
  }

  function hover(box) {
    if ((box?.id ?? null) === viewport.hovered) return;
    viewport.hovered = box?.id ?? null;
    canvas.classList.toggle("over", Boolean(box));
    canvas.title = [box?.title, box?.subtitle].filter(Boolean).join("\n");
    viewport.redraw();
  }

  canvas.addEventListener("pointerdown", (start) => {
    cancel();
    canvas.setPointerCapture(start.pointerId);
    drag = { start, last: start, hit: hitAt(start), action: null };
  });
  canvas.addEventListener("pointermove", (event) => {
    canvas.classList.toggle("pill", !drag && Boolean(boundaryAt(event)));
    if (!drag) return hover(hitAt(event)?.box);
    const distance = Math.hypot(event.x - drag.start.x, event.y - drag.start.y);
    if (!drag.action && distance < DRAG_PIXELS) return;
    drag.action ??= begin(drag);
    drag.action.move(event, drag.last);
    drag.last = event;
  });
  canvas.addEventListener("pointerup", (event) => {
    if (drag?.action) drag.action.end?.(event);
    else if (drag) click(drag);
    drag = null;
  });
  canvas.addEventListener("pointercancel", cancel);
  canvas.addEventListener("pointerleave", () => hover(null));
  canvas.addEventListener("dblclick", (event) => {
    const hit = hitAt(event);
    if (hit?.box.kind === "group" && !hit.onToggle) toggle(hit.box.id);
  });
  root.addEventListener("canceldrag", cancel);

  let lastWheel = -Infinity;
  const onWheel = (event) => {
    event.preventDefault();
    if (event.timeStamp - lastWheel > 500) report({ do: "moved" });
    lastWheel = event.timeStamp;
    const unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 20;
    const [dx, dy] = [event.deltaX * unit, event.deltaY * unit];
    if (event.ctrlKey || event.metaKey) {
      // A pinch comes in small steps and a wheel in large ones; the limit suits both.
      viewport.zoomBy(Math.exp(-Math.max(-24, Math.min(dy, 24)) / 100), viewport.toScene(event));
    } else if (event.shiftKey && !dx) viewport.pan(-dy, 0);
    else viewport.pan(-dx, -dy);
  };
  canvas.addEventListener("wheel", onWheel, { passive: false });

  const steer = (event) => {
    if (event.buttons) viewport.centreOn(...viewport.fromMinimap(event.offsetX, event.offsetY));
  };
  minimap.addEventListener("pointerdown", (event) => {
    minimap.setPointerCapture(event.pointerId);
    steer(event);
  });
  minimap.addEventListener("pointermove", steer);
}
