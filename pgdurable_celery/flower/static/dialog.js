// The server draws each dialog, with what it has shown in a hidden field. Confirming posts that back.
import { refresh, request, say } from "./live.js";

const UNSURE = "The server did not answer, so this may or may not have been done. It is safe to confirm again.";

async function textOf(response) {
  if (response.ok) return response.text();
  const isText = response.headers.get("Content-Type")?.startsWith("text/plain");
  if (!isText && response.status === 403) throw new Error("Flower has refused this. Reload the page, and sign in if it asks you to.");
  throw new Error(isText ? await response.text() : `Flower could not do this (${response.status}). Its log says why.`);
}

function show(dialog, id, text) {
  Object.assign(dialog.querySelector(id), { hidden: !text, textContent: text ?? "" });
}

function warningFor({ name, match }, awaited) {
  if (!name.value || awaited.some(([each, wanted]) => each.trim() === name.value.trim() && wanted.trim() === match.value.trim())) return null;
  const what = `“${name.value}”${match.value ? ` with the match ${match.value}` : ""}`;
  return `No node is waiting for ${what}. If you confirm, the signal is kept until one does.`;
}

async function confirm(dialog, form, url) {
  const button = form.querySelector("#dialog-confirm");
  // The button is off while a request is out, so that a double click sends one.
  Object.assign(button, { disabled: true, textContent: "Working…" });
  show(dialog, "#dialog-error", null);
  try {
    const body = new URLSearchParams(new FormData(form));
    const { message, go } = JSON.parse(await textOf(await request(url, { method: "POST", body }, UNSURE)));
    say("message", message);
    if (go && dialog.open) return location.assign(go);
    dialog.close();
  } catch (error) {
    if (dialog.open) show(dialog, "#dialog-error", error.message);
    else say("message", error.message);
    Object.assign(button, { disabled: false, textContent: "Confirm" });
  }
  refresh();
}

export async function ask(url) {
  const template = document.getElementById("new-dialog");
  const dialog = template.content.firstElementChild.cloneNode(true);
  document.getElementById("dialog")?.remove();
  template.before(dialog);
  dialog.addEventListener("close", () => dialog.remove());
  dialog.addEventListener("click", (event) => event.target.matches("[data-close]") && dialog.close());
  addEventListener("pagehide", () => dialog.remove(), { once: true });
  say("message", null);
  dialog.showModal();
  try {
    const drawn = await textOf(await request(url, {}, "The server cannot be reached. Nothing has been changed."));
    const form = new DOMParser().parseFromString(drawn, "text/html").querySelector("form");
    dialog.replaceChildren(form);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      confirm(dialog, form, url);
    });
    if (form.dataset.awaited) {
      form.oninput = () => show(dialog, "#dialog-warning", warningFor(form.elements, JSON.parse(form.dataset.awaited)));
      form.oninput();
    }
    form.querySelector("label :is(input, select, textarea), [data-close]").focus();
  } catch (error) {
    dialog.querySelector("[role=status]").hidden = true;
    show(dialog, "#dialog-error", error.message);
  }
}
