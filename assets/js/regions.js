// Puts Python's HTML into the page, and draws the charts in it.

/** Changes only what differs, so that focus, scrolling and a click in progress survive. */
export function fill(region, html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  // Nodes are matched by position. Blank text between sections would shift them, and lose typing.
  if (template.content.querySelector("section")) {
    template.content.replaceChildren(...template.content.children);
  }
  const subject = region.firstElementChild?.id;
  const firstBefore = region.querySelector("[autofocus]");
  patchChildren(region, template.content);
  if (region.firstElementChild?.id !== subject) region.scrollTop = 0;
  if (!region.contains(document.activeElement)) {
    const first = region.querySelector("[autofocus]");
    const dialog = region.querySelector("[role=dialog]");
    (first === firstBefore ? dialog : (first ?? dialog))?.focus({ preventScroll: true });
  }
  for (const chart of region.querySelectorAll("[data-figure]")) plot(chart);
}

function patchChildren(parent, model) {
  const wanted = [...model.childNodes];
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (!alike(old, node)) old.replaceWith(node);
    else if (old.nodeType !== Node.ELEMENT_NODE) old.nodeValue = node.nodeValue;
    else patch(old, node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function alike(old, node) {
  const isChart = (each) => Boolean(each.dataset?.figure);
  return old.nodeName === node.nodeName && old.id === node.id && isChart(old) === isChart(node);
}

function patch(old, node) {
  if (node.dataset.figure) {
    old.dataset.figure = node.dataset.figure;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const { value } = node;
  patchChildren(old, node);
  if (old.dataset.input && old !== document.activeElement) old.value = value;
}

let plotly;

/** plotly.js is several megabytes, so it loads when the first chart needs it. */
function loadPlotly() {
  plotly ??= window.Plotly;
  plotly ??= new Promise((resolve) => {
    const script = document.createElement("script");
    script.src = "/hetq/plotly.js";
    script.onload = () => resolve(window.Plotly);
    document.head.append(script);
  });
  return plotly;
}

async function plot(chart) {
  const { figure } = chart.dataset;
  if (chart.plotted === figure) return;
  chart.plotted = figure;
  const { data, layout } = JSON.parse(figure);
  chart.style.height = `${layout.height}px`;
  const Plotly = await loadPlotly();
  if (!chart.isConnected || chart.plotted !== figure) return;
  await Plotly.react(chart, data, layout, { displayModeBar: false, responsive: true });
  chart.removeAllListeners("plotly_click");
  chart.on("plotly_click", ({ points: [{ customdata: detail }] }) => {
    if (detail) chart.dispatchEvent(new CustomEvent("run", { bubbles: true, detail }));
  });
}
