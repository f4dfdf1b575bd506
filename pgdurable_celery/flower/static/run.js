// A run's page: it polls the run's state, and keeps the picture, details and buttons in step.

import { badge, duration, html, numberOf } from "./dom.js";
import { draw } from "./graph.js";
import { timeline } from "./timeline.js";

const POLL_MS = 1000;
const byId = (id) => document.getElementById(id);
const { url, root } = byId("run").dataset;
const isLive = (run) => ["pending", "running"].includes(run.status);
const section = (title, text) => text && [html("h3", {}, title), html("pre", {}, text)];
const runLink = (id) => html("a", { href: `${root}workflows/${id}` }, id);

let run, steps, drawn, detailsShown, zoom;
let selected = location.hash.slice(1);

async function request(path, options) {
  const response = await fetch(`${location.origin}${url}/${path}`, options);
  if (response.ok) return response.json();
  const isText = response.headers.get("Content-Type")?.startsWith("text/plain");
  throw new Error(isText ? await response.text() : `${response.status} ${response.statusText}`);
}

function* walk(sequence) {
  for (const step of sequence) {
    yield step;
    for (const branch of step.branches ?? []) yield* walk(branch.steps);
  }
}

function notify(text, kind) {
  Object.assign(byId("notice"), { hidden: !text, textContent: text, className: `wf-notice ${kind}` });
}

function showHeader() {
  const { workflow, key, parent_id, created_at, error, undo_failed, has_undone } = run.overview;
  byId("title").textContent = workflow ?? "Run";
  byId("status").replaceChildren(badge(run.status));
  const facts = [`Started ${created_at.slice(0, 19).replace("T", " ")} UTC`, key && `key ${key}`, run.label && `label ${run.label}`];
  byId("facts").replaceChildren(html("span", {}, facts.filter(Boolean).join(" · "), parent_id && [" · child of ", runLink(parent_id)]));
  if (run.status === "pending") notify("No worker has taken this run up yet.", "pending");
  else notify(error && `${error.type}: ${error.message}${undo_failed ? " An undo step failed too." : ""}`, run.status);
  const offered = { signal: isLive(run), cancel: isLive(run), resume: run.status === "failed" && !has_undone };
  for (const button of document.querySelectorAll("[data-action]")) button.hidden = !offered[button.dataset.action];
}

function resize() {
  const picture = byId("graph").firstChild;
  const { width } = picture.viewBox.baseVal;
  const scale = zoom ?? Math.min(1, Math.max((byId("graph").clientWidth - 32) / width, 0.85));
  picture.style.width = `${width * scale}px`;
  return scale;
}

function centre() {
  const box = byId("graph").querySelector(".selected > .wf-box")?.getBoundingClientRect();
  const view = byId("graph").getBoundingClientRect();
  if (box) byId("graph").scrollBy(box.x + box.width / 2 - view.x - view.width / 2, box.y - view.y - view.height / 2);
}

function showGraph() {
  const text = JSON.stringify(run.steps);
  if (text !== drawn) byId("graph").replaceChildren(draw(run.steps));
  resize();
  const decider = steps.get(selected)?.decided_by;
  for (const node of byId("graph").querySelectorAll(".wf-node")) {
    node.classList.toggle("selected", node.dataset.id === selected);
    node.classList.toggle("decider", node.dataset.id === decider);
  }
  if (!drawn) centre();
  drawn = text;
}

function attempt({ attempt, item, worker, started_at, ended_at, error, task_id }) {
  const took = duration(Date.parse(ended_at) - Date.parse(started_at ?? ended_at));
  return html("li", {},
    badge(error ? "failed" : "completed"),
    ` attempt ${attempt}${item.length ? `, item ${item.join(".")}` : ""}, ${took}${worker ? ` on ${worker}` : ""} `,
    html("a", { href: `${root}task/${task_id}` }, "Flower task"),
    error && html("details", {}, html("summary", {}, `${error.type}: ${error.message}`), html("pre", {}, error.traceback ?? "No traceback")));
}

async function showDetails() {
  const step = steps.get(selected);
  const node = step && (await request(`nodes/${step.id}`));
  const wait = run.waits.find((each) => each.node_id === step?.id);
  const text = JSON.stringify([step?.id, step?.note, step?.status, node, wait, run.output]);
  if (step?.id !== steps.get(selected)?.id || text === detailsShown) return;
  detailsShown = text;
  const contents = step
    ? [
        html("h2", {}, `${step.type} ${numberOf(step.id)} `, step.name && `as ${step.name} `, badge(step.status)),
        step.status !== "failed" && step.note && html("p", {}, step.note),
        wait?.waits_for === "child" && html("p", {}, "Child run ", runLink(wait.detail)),
        wait?.task_id && html("p", {}, html("a", { href: `${root}task/${wait.task_id}` }, "Flower task")),
        section("Step", node.sql ?? step.text),
        section(step.type === "TASK" ? "Input: args and kwargs" : "Input", wait?.input ?? node.attempts[0]?.input),
        section("Result", node.result),
        section("Error", node.error),
        node.attempts.length > 0 && [html("h3", {}, "Attempts, latest first"), html("ul", {}, node.attempts.map(attempt))],
        section("Stamp", node.stamp),
      ]
    : [html("h2", {}, "Run"), html("p", { class: "wf-muted" }, "Choose a node to see its details."), section("Input", run.overview.input), section("Output", run.output)];
  byId("details").replaceChildren(html("div", {}, contents));
}

async function refresh() {
  try {
    run = await request("state");
    steps = new Map([...walk(run.steps)].map((step) => [step.id, step]));
    if (!drawn) selected ||= run.overview.error?.node ?? [...steps.values()].find((step) => step.status === "running" && !step.branches)?.id;
    showHeader();
    showGraph();
    byId("timeline").replaceChildren(...timeline(run, steps));
    await showDetails();
  } catch (error) {
    notify(`This page is not up to date: ${error.message}`, "failed");
  }
}

function select(event) {
  if (event.type === "keydown" && event.key !== "Enter") return;
  selected = event.target.closest("[data-id]")?.dataset.id;
  history.replaceState(null, "", `#${selected ?? ""}`);
  showGraph();
  showDetails();
}

function ask(action) {
  const form = byId("dialog").querySelector("form");
  form.reset();
  form.querySelector("h2").textContent = { signal: "Send a signal", cancel: "Cancel this run", resume: "Resume from the failed step" }[action];
  for (const part of form.querySelectorAll("[data-for]")) part.hidden = !part.dataset.for.includes(action);
  form.elements.name.value = [...steps.values()].find((step) => step.signal && step.status === "running")?.signal ?? "";
  byId("data-label").textContent = action === "signal" ? "Data, as JSON" : "To skip the step, give its result as JSON";
  byId("dialog-error").textContent = "";
  byId("dialog-close").onclick = () => byId("dialog").close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    try {
      await request(action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
      byId("dialog").close();
      refresh();
    } catch (error) {
      byId("dialog-error").textContent = error.message;
    }
  };
  byId("dialog").showModal();
}

for (const id of ["graph", "timeline"]) for (const type of ["click", "keydown"]) byId(id).addEventListener(type, select);
for (const button of document.querySelectorAll("[data-action]")) button.onclick = () => ask(button.dataset.action);
for (const button of document.querySelectorAll("[data-zoom]")) {
  button.onclick = () => {
    const { width, height } = byId("graph").firstChild.viewBox.baseVal;
    const whole = Math.min(1, (byId("graph").clientWidth - 32) / width, (byId("graph").clientHeight - 32) / height);
    zoom = button.dataset.zoom === "fit" ? whole : resize() * button.dataset.zoom;
    resize();
    centre();
  };
}

// An ended run is watched too, more slowly: someone may resume it.
for (;;) {
  if (!document.hidden || !run) await refresh();
  await new Promise((resolve) => setTimeout(resolve, run && !isLive(run) ? 5 * POLL_MS : POLL_MS));
}
