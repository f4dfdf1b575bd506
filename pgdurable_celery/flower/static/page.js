// What a person can do on any of the pages.

import { ask } from "./dialog.js";
import { draw } from "./graph.js";
import { decorators, followers, keepLive, refresh } from "./live.js";

const byId = (id) => document.getElementById(id);
let zoom, drawn, followed;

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

function scrollWithin(frame, element) {
  const [box, view] = [element?.getBoundingClientRect(), frame?.getBoundingClientRect()];
  if (box && (box.top < view.top || box.bottom > view.bottom)) frame.scrollBy(0, box.y - view.y - view.height / 2);
}

// Bring what is chosen into view in each pane, but only when the choice changes, so that people can scroll away.
function follow() {
  const row = document.querySelector("#history [aria-current]");
  const chosen = `${byId("graph")?.dataset.selected} ${row?.search}`;
  if (chosen === followed) return;
  followed = chosen;
  if (!byId("graph")?.querySelector(".selected:focus")) centre();
  scrollWithin(byId("history"), row);
  scrollWithin(byId("source"), document.querySelector("#source [aria-current]"));
}

// The choice is in the URL, so that it can be sent to a colleague.
async function choose(fields) {
  const query = new URLSearchParams(fields);
  if (new URLSearchParams(location.search).has("all")) query.set("all", 1);
  history.replaceState(null, "", `?${query}`);
  await refresh();
  if (matchMedia("(max-width: 1000px)").matches) byId("details").scrollIntoView({ block: "start" });
}

// A bulk action is for the filter as it is typed, even if that has not been searched for yet.
function withFilter(url) {
  const query = new URLSearchParams(new FormData(byId("filter")));
  if ([...byId("filter").elements].some((field) => field.matches("input") && (field.value !== field.defaultValue || field.checked !== field.defaultChecked))) {
    history.replaceState(null, "", `?${query}`);
    refresh();
  }
  return `${url}?${query}`;
}

function activate(event) {
  const target = event.target.closest?.("[data-dialog], [data-zoom], [data-choice], #run [data-id], #run #graph");
  if (!target || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const { dialog, filtered, zoom, id } = target.dataset;
  if (dialog) ask(filtered === undefined ? dialog : withFilter(dialog));
  else if (zoom) zoomBy(zoom);
  else choose(target.search ?? { node: id ?? "run" });
}

function moveFocus(event) {
  const step = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 }[event.key];
  const kind = [".wf-node", "#history li > a"].find((each) => event.target.matches(each));
  if (!step || !kind || event.altKey) return;
  const all = [...document.querySelectorAll(kind)];
  event.preventDefault();
  all[all.indexOf(event.target) + step]?.focus();
}

document.addEventListener("click", activate);
document.addEventListener("keydown", moveFocus);
document.addEventListener("keydown", (event) => ["Enter", " "].includes(event.key) && event.target.matches(".wf-node") && activate(event));
document.addEventListener("submit", (event) => {
  if (!event.target.matches(".wf-item")) return;
  event.preventDefault();
  choose(new FormData(event.target));
});
byId("filter")?.elements.workflow?.addEventListener("change", () => byId("filter").requestSubmit());
byId("filter")?.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

decorators.push(decorate);
followers.push(follow);
decorate(byId("live"));
follow();
keepLive();
