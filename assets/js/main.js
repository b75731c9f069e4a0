// Puts the workbench together. It outlives Streamlit's pages, so the view survives a page change.

import { listenToControls } from "./controls.js";
import { listen } from "./pointer.js";
import { fill } from "./regions.js";
import { Scene } from "./scene.js";
import { connect } from "./socket.js";
import { Store } from "./store.js";
import { Viewport } from "./viewport.js";

const TOAST_MS = 6000;
const SLOW_MS = 500;
const pane = (index) => `
  <div class="pane" ${index ? "hidden" : ""}>
    <canvas class="graph" role="img" aria-label="The model's graph"></canvas>
    <canvas class="minimap" hidden></canvas>
    <div data-region="pane${index}"></div>
  </div>`;
const SHELL = `
  <header data-region="header"></header>
  <div class="toolbar" data-region="toolbar"></div>
  <main>${pane(0)}${pane(1)}</main>
  <footer data-region="tray"></footer>
  <aside data-region="dock"></aside>
  <div class="curtain" data-region="curtain"></div>
  <div data-region="dialog"></div>
  <div class="toasts" aria-live="polite"></div>
  <div class="offline" role="alert">The server is not answering. Start hetq again to go on.</div>`;

const workbench = start();

/** Called by Streamlit whenever a page runs. */
export async function mount(component) {
  (await workbench)(component);
}

async function start() {
  await Promise.all(["base", "workbench", "panels"].map(loadStyle));
  const root = Object.assign(document.createElement("div"), { id: "hetq", innerHTML: SHELL });
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  Object.assign(root.dataset, { tool: "box", theme: localStorage.getItem("hetq-theme") ?? system });
  document.body.append(root);

  const store = new Store();
  const app = store.table("app");
  const firstPage = Promise.withResolvers();
  let streamlit;
  let active = 0;
  let settled = false;

  const viewports = [...root.querySelectorAll(".pane")].map((element, index) => {
    const [canvas, minimap] = element.querySelectorAll("canvas");
    const viewport = new Viewport(canvas, minimap, new Scene(store, index));
    canvas.viewport = viewport;
    listen(viewport, root, (command, inPane = true) => {
      active = index;
      send(inPane ? { ...command, pane: index } : command);
    });
    viewport.addEventListener("resize", () => reportSize(index));
    viewport.addEventListener("painted", () => announce(viewport));
    return viewport;
  });

  function reportSize(index) {
    const viewport = viewports[index];
    if (viewport.canvas.clientWidth) send({ do: "resize", pane: index, room: viewport.room });
  }

  /** Scripts can wait on these attributes: they are set only once the frame is painted. */
  function announce({ canvas, scene }) {
    if (canvas === viewports[0].canvas && settled) root.ariaBusy = "false";
    if (!scene.root) {
      delete canvas.dataset.hetqState;
      return delete canvas.dataset.hetqVerified;
    }
    const state = app.get("state");
    if (state === "drawn" && app.get("reported") !== app.get("revision")) {
      app.set("reported", app.get("revision"));
      send({ do: "drawn" });
    }
    setTimeout(startStreamlit);
    const [hetqRevision, hetqVerified] = [app.get("revision"), app.get("verified")];
    Object.assign(canvas.dataset, { hetqState: state, hetqRevision, hetqVerified });
  }

  const local = {
    async navigate({ page }) {
      startStreamlit();
      await firstPage.promise;
      streamlit.setTriggerValue("navigate", page);
    },
    tool: ({ tool }) => (root.dataset.tool = tool),
    focusSearch: () => root.querySelector("input[type=search]")?.select(),
    zoom({ factor }) {
      viewports[active].zoomBy(factor);
      send({ do: "moved", pane: active });
    },
    theme() {
      root.dataset.theme = root.dataset.theme === "dark" ? "light" : "dark";
      localStorage.setItem("hetq-theme", root.dataset.theme);
      for (const viewport of viewports) viewport.refresh();
    },
    look({ pane, rect: [x, y, width, height], ...manner }) {
      viewports[pane].look({ x, y, width, height }, manner);
    },
    async download({ url }) {
      const slow = setTimeout(() => local.toast({ text: "Preparing…", tone: "plain" }), SLOW_MS);
      const response = await fetch(url).finally(() => clearTimeout(slow));
      if (!response.ok) return local.toast({ text: await response.text(), tone: "error" });
      save(await response.blob(), response.headers.get("content-disposition").split('"')[1]);
    },
    async picture({ format }) {
      const viewport = viewports[active];
      if (viewport.scene.root) save(await viewport.picture(format), `graph.${format}`);
    },
    toast({ text, tone }) {
      const toast = Object.assign(document.createElement("p"), { textContent: text });
      toast.className = tone;
      toast.onclick = () => toast.remove();
      root.querySelector(".toasts").replaceChildren(toast);
      setTimeout(() => toast.remove(), TOAST_MS + 30 * text.length);
    },
  };

  function run(command) {
    if (Object.hasOwn(local, command.do)) local[command.do](command);
    else send(command.pane === null ? { ...command, pane: active } : command);
  }

  store.watch((delta) => {
    for (const [name, html] of Object.entries({ ...delta.html, ...delta.dock })) {
      fill(root.querySelector(`[data-region=${name}]`), html ?? "");
    }
    active = Math.min(active, app.get("panes") - 1);
    viewports.forEach((viewport, index) => {
      viewport.canvas.parentElement.hidden = index >= app.get("panes");
      if (delta[`${index}/frames`]) viewport.holdAnchor();
      if (delta.app || Object.keys(delta).some((name) => name.startsWith(`${index}/`))) {
        viewport.refresh();
      }
    });
  });

  const transmit = connect({
    onOpen() {
      store.clear();
      root.classList.remove("disconnected");
      if (streamlit) showPage();
      viewports.forEach((_, index) => reportSize(index));
    },
    onMessage(message) {
      store.apply(message.tables);
      message.effects.forEach(run);
      settled = message.settled;
      if (settled && root.ariaBusy === "true") viewports[0].redraw();
    },
    onClose: () => root.classList.add("disconnected"),
  });

  function send(command) {
    settled = false;
    root.ariaBusy = "true";
    transmit(command);
  }

  function showPage() {
    const { page, overlay, dock } = streamlit.data;
    root.style.setProperty("--dock", `${dock}px`);
    send({ do: "page", page, overlay });
  }

  listenToControls(root, store.table("keys"), run);
  return (component) => {
    // A tab starts on the explorer, and may have been worked in before Streamlit is up.
    const changed = component.data.page !== (streamlit?.data.page ?? "explorer");
    streamlit = component;
    firstPage.resolve();
    if (changed) showPage();
  };
}

/** The front page holds Streamlit back, as its scripts would delay the first picture. */
function startStreamlit() {
  const held = document.querySelector("template#streamlit");
  held?.replaceWith(document.importNode(held.content, true));
}

function loadStyle(name) {
  const href = new URL(`../css/${name}.css`, import.meta.url);
  const link = Object.assign(document.createElement("link"), { rel: "stylesheet", href });
  document.head.append(link);
  return new Promise((resolve) => (link.onload = resolve));
}

function save(blob, name) {
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
