// The picture. Each function returns a block: {width, height, element}, entered at the middle of
// its top and left at the middle of its bottom.

const LEAF = { width: 250, height: 34 };
const LINE = 14;
const CHARACTER = 6.7;
const GAP = 20;
const PAD = 12;
const STEPS_PER_COLUMN = 14;
const BRANCHES_PER_ROW = 4;
const MAX_BRANCHES = 64;
const MARKS = { completed: "✓", failed: "✕", running: "●", pending: "○", skipped: "–", stopped: "■", returned: "↳" };

// Elements are built from text nodes, never from markup, so that users' text stays text.
function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

let drawsAll;
const numberOf = (id) => `#${parseInt(id, 16)}`;
const stateOf = (step) => (step.has_returned ? "returned" : step.is_stopped ? "stopped" : step.status);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const at = (x, y, block) => svg("g", { transform: `translate(${x} ${y})` }, block.element);
const edge = (d) => svg("path", { d, class: "wf-edge", "marker-end": "url(#arrow)" });
const cut = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const chunks = (list, size) =>
  Array.from({ length: Math.ceil(list.length / size) }, (_, index) => list.slice(index * size, (index + 1) * size));

// A step's title and note, in a box of this width.
function caption(step, width) {
  const room = Math.floor((width - 40) / CHARACTER);
  const title = step.branches ? `${step.text} ${numberOf(step.id)}` : step.text;
  const note = [step.name && `as ${step.name}`, step.note].filter(Boolean).join(" · ");
  const lines = note.match(new RegExp(`\\S.{0,${room + 3}}(?=\\s|$)|\\S{${room + 4}}`, "g")) ?? [];
  const shown = lines.length > 3 ? [...lines.slice(0, 2), `${lines[2]}…`] : lines;
  const elements = [
    svg("title", {}, `${step.text}\n${stateOf(step)}\n${note}`),
    svg("text", { x: 11, y: 22, class: "wf-mark" }, MARKS[stateOf(step)]),
    svg("text", { x: 29, y: 22, class: "wf-title" }, cut(title, room)),
    shown.map((line, index) => svg("text", { x: 29, y: 38 + index * LINE, class: "wf-note" }, line)),
  ];
  return { height: LEAF.height + shown.length * LINE, elements };
}

function box(step, width, height, ...contents) {
  const attributes = {
    class: `wf-node ${step.status} ${step.branches ? "frame" : "leaf"} ${stateOf(step)} ${step.has_failures ? "troubled" : ""}`,
    id: `node-${step.id}`,
    "data-id": step.id,
    "data-decided-by": step.decided_by ?? "",
    tabindex: 0,
    role: "button",
    "aria-label": `${step.text}${step.name ? ` as ${step.name}` : ""}, ${stateOf(step)}`,
  };
  return svg("g", attributes, svg("rect", { width, height, rx: 8, class: "wf-box" }), contents);
}

function progressBar({ total, completed, failed }, y, width) {
  const part = (from, count, kind) =>
    svg("rect", { x: PAD + (width * from) / (total || 1), y, width: (width * count) / (total || 1), height: 8, class: `wf-part ${kind}` });
  return [part(0, total || 1, "track"), part(0, completed, "completed"), part(completed, failed, "failed")];
}

// Of very many branches, only those that failed are drawn, and a few others.
function fold(step) {
  if (drawsAll || step.branches.length <= MAX_BRANCHES) return step;
  const having = (status) => step.branches.filter((branch) => branch.steps.some((each) => each.status === status));
  const [failed, total] = [having("failed"), step.branches.length];
  const completed = step.branches.filter((branch) => branch.steps.every((each) => each.status === "completed")).length;
  const branches = [...new Set([...failed, ...having("running"), ...step.branches])].slice(0, Math.max(failed.length, BRANCHES_PER_ROW * 2));
  const note = `${completed} of ${total} done, ${failed.length} failed; showing ${branches.length}. Choose this box for the rest`;
  return { ...step, branches, note, progress: { total, completed, failed: failed.length } };
}

function frame(step) {
  const isParallel = ["JOIN", "RACE"].includes(step.type);
  const heading = isParallel ? 0 : 18;
  const perRow = Math.max(BRANCHES_PER_ROW, Math.ceil(Math.sqrt(step.branches.length / 4)));
  const rows = chunks(step.branches.map((branch) => ({ ...sequence(branch.steps), title: branch.title })), perRow);
  const widthOf = (row) => sum(row.map((block) => block.width + PAD)) + PAD;
  const width = Math.max(...rows.map(widthOf));
  const title = caption(step, width);
  const bar = step.progress && progressBar(step.progress, title.height, width - 2 * PAD);
  let y = title.height + (bar ? 18 : 2);
  const inside = rows.map((row) => {
    let x = (width - widthOf(row)) / 2 + PAD;
    const placed = row.map((block) => {
      const label = heading && svg("text", { x: x + 2, y: y + 11, class: "wf-heading" }, block.title);
      const drawn = [label, at(x, y + heading, block)];
      x += block.width + PAD;
      return drawn;
    });
    y += heading + Math.max(...row.map((block) => block.height)) + PAD;
    return placed;
  });
  return { width, height: y, element: svg("g", {}, box(step, width, y, title.elements, bar), inside) };
}

function node(step) {
  if (step.branches) return frame(fold(step));
  const { height, elements } = caption(step, LEAF.width);
  return { width: LEAF.width, height, element: box(step, LEAF.width, height, elements) };
}

function column(blocks) {
  const width = Math.max(...blocks.map((block) => block.width));
  let y = -GAP;
  const placed = blocks.map((block, index) => {
    const drawn = [index > 0 && edge(`M${width / 2} ${y} v${GAP - 1}`), at((width - block.width) / 2, y + GAP, block)];
    y += GAP + block.height;
    return drawn;
  });
  return { width, height: y, element: svg("g", {}, placed) };
}

// A long one goes on in further columns.
function sequence(steps) {
  const perColumn = Math.max(STEPS_PER_COLUMN, Math.ceil(Math.sqrt(steps.length * 3)));
  const blocks = steps.map(node);
  const [widest, length] = [Math.max(...blocks.map((block) => block.width)), sum(blocks.map((block) => block.height + GAP))];
  const count = Math.min(Math.ceil(steps.length / perColumn), Math.ceil(Math.sqrt(length / widest)));
  const columns = chunks(blocks, Math.ceil(steps.length / count)).map(column);
  if (count === 1) return columns[0];
  let x = 0;
  const placed = columns.map((block, index) => {
    const next = columns[index + 1];
    const turn = next && edge(
      `M${x + block.width / 2} ${GAP + block.height} v${GAP / 2} H${x + block.width + GAP} V2 h${GAP + next.width / 2} V${GAP - 1}`,
    );
    const drawn = [turn, at(x, GAP, block)];
    x += block.width + 2 * GAP;
    return drawn;
  });
  const height = Math.max(...columns.map((block) => block.height)) + 2 * GAP;
  return { width: x - 2 * GAP, height, element: svg("g", {}, placed) };
}

export function draw(steps, all) {
  drawsAll = all;
  const { width, height, element } = sequence(steps);
  const head = { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 5, markerHeight: 5, orient: "auto" };
  const arrow = svg("marker", head, svg("path", { d: "M0 0 L8 4 L0 8 z", class: "wf-arrow" }));
  return svg("svg", { viewBox: `-4 -4 ${width + 8} ${height + 8}` }, svg("defs", {}, arrow), element);
}
