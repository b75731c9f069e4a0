// The offline report. It has no server, so it looks each answer up in what Python built in.

import { listen } from "./pointer.js";
import { fill } from "./regions.js";
import { Scene } from "./scene.js";
import { Store } from "./store.js";
import { Viewport } from "./viewport.js";

const content = JSON.parse(document.getElementById("content").textContent);
const page = document.getElementById("hetq");
const dock = page.querySelector("aside");
const [graph, minimap] = page.querySelectorAll("canvas");
const tables = new Store();
const viewport = new Viewport(graph, minimap, new Scene(tables, 0));
const { levels, origins, spans } = content;
let shownPage;

function put(name, values) {
  tables.table(`0/${name}`).clear();
  tables.apply({ [`0/${name}`]: values });
  viewport.refresh();
}

function select(names) {
  const chosen = new Set(names);
  const marks = {};
  for (const [id, span] of Object.entries(spans)) {
    const members = origins.slice(...span);
    const count = members.filter((name) => chosen.has(name)).length;
    if (count) marks[id] = count === members.length ? "all" : "some";
  }
  put("selected", marks);
  if (shownPage !== "explorer") return;
  fill(dock, chosen.size === 1 ? content.inspectors[names[0]] : content.panels.explorer);
}

function colourBy(overlay) {
  put("paint", content.paint[overlay]);
  for (const legend of page.querySelectorAll(".legend")) {
    legend.hidden = legend.dataset.overlay !== overlay;
  }
}

const answers = {
  navigate(command) {
    shownPage = command.page;
    page.style.setProperty("--dock", `${content.widths[shownPage]}px`);
    for (const link of page.querySelectorAll("[data-page]")) {
      link.classList.toggle("on", link.dataset.page === shownPage);
    }
    fill(dock, content.panels[shownPage]);
  },
  theme() {
    page.dataset.theme = page.dataset.theme === "dark" ? "light" : "dark";
    viewport.refresh();
  },
  zoom: ({ factor }) => viewport.zoomBy(factor),
  fit: () => viewport.look(viewport.scene.all),
  depth({ level }) {
    put("frames", levels.at(level));
    viewport.look(viewport.scene.all, { least: 0.15 });
  },
  toggle({ id }) {
    const opens = levels.findIndex((frames) => Object.hasOwn(frames, id));
    put("frames", levels[viewport.scene.frames.has(id) ? opens - 1 : opens]);
    viewport.holdAnchor();
  },
  click: ({ id }) => select(id === null ? [] : origins.slice(...spans[id])),
  show({ nodes }) {
    select(nodes);
    if (!nodes.length) return;
    const hasIt = (frames) =>
      Object.values(frames).some(({ boxes }) => boxes.some(({ id }) => id === nodes[0]));
    if (!viewport.scene.locate(nodes[0])) put("frames", levels.find(hasIt));
    viewport.look(viewport.scene.locate(nodes[0]), { glide: true });
  },
  show_boundary({ tensor }) {
    answers.navigate({ page: "explorer" });
    select([tensor]);
  },
  show_finding: ({ key }) => answers.show({ nodes: content.findings[key] }),
  select_delegate: ({ index }) => answers.show({ nodes: content.delegates[index] }),
};

const answer = (command) => answers[command.do]?.(command);
listen(viewport, page, answer);
page.addEventListener("run", ({ detail }) => answer(detail));
page.addEventListener("click", ({ target }) => {
  const control = target.closest("[data-do]");
  if (control) answer(JSON.parse(control.dataset.do));
});
page.querySelector("select").addEventListener("input", ({ target }) => colourBy(target.value));
viewport.addEventListener("resize", () => viewport.look(viewport.scene.all, { least: 0.6 }), {
  once: true,
});
viewport.addEventListener("painted", () => (graph.dataset.hetqState = "confirmed"));
graph.viewport = viewport;
page.dataset.theme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
put("frames", content.overview);
colourBy("actual");
answers.navigate({ page: "explorer" });
