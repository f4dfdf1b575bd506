// The one dialog. Its button's data says where it posts, and which fields it has.

import { refresh, say } from "./live.js";

const byId = (id) => document.getElementById(id);

async function post(url, form) {
  const response = await fetch(location.origin + url, { method: "POST", body: new URLSearchParams(new FormData(form)) });
  if (response.ok) return response.json();
  const isText = response.headers.get("Content-Type")?.startsWith("text/plain");
  throw new Error(isText ? await response.text() : `${response.status} ${response.statusText}`);
}

// The button is off while a request is out, so that a double click sends one.
async function whileBusy(work) {
  byId("dialog-confirm").disabled = true;
  say("dialog-error", null);
  try {
    byId("dialog-confirm").disabled = await work();
  } catch (error) {
    say("dialog-error", error.message);
    byId("dialog-confirm").disabled = false;
  }
}

function warningFor({ name, match }, awaited) {
  if (!awaited || JSON.parse(awaited).some(([each, wanted]) => each === name.value.trim() && wanted === match.value.trim())) return null;
  const what = `“${name.value}”${match.value ? ` with the match ${match.value}` : ""}`;
  return `No node is waiting for ${what}. If you confirm, the signal is kept until one does.`;
}

export function ask({ url, title, about, fields = "", values = "{}", dataLabel, awaited, counts }) {
  const form = byId("dialog").querySelector("form");
  // The key makes a request that is sent twice count once.
  const key = crypto.getRandomValues(new Uint32Array(3)).join("-");
  form.reset();
  for (const [name, value] of Object.entries({ key, as_of: "", ...JSON.parse(values) })) form.elements[name].value = value;
  for (const part of form.querySelectorAll("[data-field]")) part.hidden = !fields.split(" ").includes(part.dataset.field);
  form.querySelector("h2").textContent = title;
  for (const [id, text] of Object.entries({ "dialog-about": about, "data-label": dataLabel, "dialog-count": null, "message": null })) say(id, text);
  form.oninput = () => say("dialog-warning", warningFor(form.elements, awaited));
  form.oninput();

  async function count() {
    const answer = await post(url, form);
    form.elements.as_of.value = answer.as_of;
    say("dialog-count", `This will act on ${answer.count.toLocaleString("en")} run(s).${answer.message ? `\n${answer.message}` : ""}`);
    return answer.count === 0;
  }

  async function act() {
    const answer = await post(url, form);
    byId("dialog").close();
    say("message", answer.message);
    if (answer.go) location.assign(answer.go);
    else refresh();
    return true;
  }

  form.onsubmit = (event) => {
    event.preventDefault();
    whileBusy(counts !== undefined && !form.elements.as_of.value ? count : act);
  };
  byId("dialog-close").onclick = () => byId("dialog").close();
  byId("dialog").showModal();
  whileBusy(counts === undefined ? () => false : count);
}
