// What a person can do on any of the pages.

import { ask } from "./dialog.js";
import { draw } from "./graph.js";
import { decorators, keepLive, refresh } from "./live.js";

const byId = (id) => document.getElementById(id);
let zoom, drawn;

// A graph is laid out again only when it has changed.
function decorate(live) {
  const graph = live.querySelector("#graph");
  if (!graph) return;
  const { steps, selected } = graph.dataset;
  delete graph.dataset.steps;
  if (drawn?.steps !== steps) drawn = { steps, picture: draw(JSON.parse(steps), new URLSearchParams(location.search).has("all")) };
  const picture = drawn.picture.cloneNode(true);
  const chosen = selected && picture.querySelector(`[data-id="${selected}"]`);
  chosen?.classList?.add("selected");
  if (chosen) picture.querySelector(`[data-id="${chosen.dataset.decidedBy}"]`)?.classList.add("decider");
  graph.replaceChildren(picture);
  resize(picture);
}

function resize(picture) {
  const { width } = picture.viewBox.baseVal;
  const scale = zoom ?? Math.min(1, Math.max((byId("graph").clientWidth - 32) / width, 0.85));
  picture.style.width = `${width * scale}px`;
  return scale;
}

function centre() {
  const box = byId("graph")?.querySelector(".selected > .wf-box")?.getBoundingClientRect();
  const view = byId("graph")?.getBoundingClientRect();
  if (box) byId("graph").scrollBy(box.x + box.width / 2 - view.x - view.width / 2, box.y - view.y - view.height / 2);
}

function zoomBy(factor) {
  const picture = byId("graph").firstChild;
  const { width, height } = picture.viewBox.baseVal;
  const whole = Math.min(1, (byId("graph").clientWidth - 32) / width, (byId("graph").clientHeight - 32) / height);
  zoom = factor === "fit" ? whole : resize(picture) * factor;
  resize(picture);
  centre();
}

// The choice is in the URL, so that it can be sent to a colleague.
async function choose(node, item) {
  const query = new URLSearchParams(location.search);
  query.set("node", node);
  if (item) query.set("item", item);
  else query.delete("item");
  history.replaceState(null, "", `?${query}`);
  await refresh();
}

async function activate(event) {
  const target = event.target.closest?.("[data-action], [data-zoom], #run [data-id], #run #graph");
  if (!target || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  if (target.dataset.action) return ask(target.dataset);
  if (target.dataset.zoom) return zoomBy(target.dataset.zoom);
  await choose(target.dataset.id ?? "run", target.dataset.item);
  if (target.matches(".wf-lane")) {
    byId("graph").scrollIntoView({ block: "nearest" });
    centre();
  }
}

document.addEventListener("click", activate);
document.addEventListener("keydown", (event) => ["Enter", " "].includes(event.key) && event.target.matches(".wf-node") && activate(event));
document.addEventListener("submit", (event) => {
  if (!event.target.matches(".wf-item")) return;
  event.preventDefault();
  choose(event.target.dataset.node, event.target.elements.namedItem("item").value.trim());
});
byId("filter")?.elements.workflow.addEventListener("change", () => byId("filter").requestSubmit());
byId("filter")?.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

decorators.push(decorate);
decorate(byId("live"));
centre();
keepLive();
