// Where the time went: a row for each node, and a bar for each of its attempts and waits.

import { duration, html } from "./dom.js";

const MAX_ROWS = 60;
const WAITS = ["SLEEP", "WAIT_SCHEDULE", "SIGNAL", "CHILD"];

export function timeline(run, steps) {
  const { created_at, ended_at, now, spans } = run.overview;
  const [start, end] = [created_at, ended_at ?? now].map(Date.parse);
  const running = run.waits.filter((wait) => wait.waits_for === "worker").map((wait) => ({ ...wait, started_at: wait.since }));
  const rows = new Map();
  for (const span of [...spans, ...running]) {
    const step = steps.get(span.node_id);
    const from = Date.parse(span.started_at);
    // A wait that was abandoned has no end to show.
    const to = span.ended_at ? Date.parse(span.ended_at) : step.status === "running" ? end : from;
    const kind = span.failed ? "failed" : WAITS.includes(step.type) ? "waiting" : span.ended_at ? "completed" : "running";
    const row = rows.get(step.id) ?? rows.set(step.id, { step, bars: [], total: 0, first: from }).get(step.id);
    row.bars.push({ from, to, kind });
    row.total += to - from;
    row.first = Math.min(row.first, from);
  }
  const shown = [...rows.values()].sort((a, b) => b.total - a.total).slice(0, MAX_ROWS).sort((a, b) => a.first - b.first);
  const share = (ms) => `${(100 * ms) / Math.max(end - start, 1)}%`;
  const bar = ({ from, to, kind }) =>
    html("i", { class: kind, style: `left:${share(from - start)};width:${share(to - from)}`, title: `${kind}, ${duration(to - from)}` });
  const scope = rows.size > MAX_ROWS ? `; the ${MAX_ROWS} slowest nodes` : "";
  return [
    html("h2", {}, "Timeline ", html("small", { class: "wf-muted" }, `${duration(end - start)} in all${scope}`)),
    ...shown.map(({ step, bars, total }) =>
      html("div", { class: "wf-lane", "data-id": step.id },
        html("span", {}, step.text), html("div", {}, bars.map(bar)), html("span", { class: "wf-muted" }, duration(total)))),
  ];
}
