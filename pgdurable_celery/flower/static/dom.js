// Elements are built from text nodes, never from markup, so that users' text stays text.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

export const html = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const badge = (status) => html("span", { class: `wf-badge ${status}` }, status);

export const numberOf = (id) => `#${parseInt(id, 16)}`;

export function duration(ms) {
  const units = [[864e5, "d"], [36e5, "h"], [6e4, "min"], [1e3, "s"]];
  const [size, unit] = units.find(([size]) => ms >= size) ?? [];
  return size ? `${(ms / size).toFixed(1)} ${unit}` : `${Math.round(ms)} ms`;
}
