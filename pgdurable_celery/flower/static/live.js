// Keeps a page up to date. The server draws it again, and Idiomorph changes only what differs, so that focus,
// scrolling and what is being typed all stay.

const SLOW_MS = 3000;
const GIVE_UP_MS = 15000;
const byId = (id) => document.getElementById(id);

// Each is given the new content before it is merged in.
export const decorators = [];
let latest = 0;

export function say(id, text) {
  Object.assign(byId(id), { hidden: !text, textContent: text ?? "" });
}

function markStale(cause) {
  say("stale", cause && !byId("problem") && `This page is not up to date, and keeps trying. ${cause}`);
  byId("live").classList.toggle("stale", Boolean(cause));
}

export async function refresh() {
  const mine = ++latest;
  const slow = setTimeout(() => mine === latest && markStale("The server has not answered."), SLOW_MS);
  try {
    const options = { headers: { Accept: "text/html" }, signal: AbortSignal.timeout(GIVE_UP_MS) };
    const response = await fetch(location.origin + location.pathname + location.search, options);
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
    if (mine !== latest) return;
    if (!response.ok) return markStale(fresh?.querySelector("h1").textContent ?? `${response.status} ${response.statusText}`);
    if (byId("problem")) return location.reload();
    for (const decorate of decorators) decorate(fresh);
    const keepsOpen = (name, element) => !(name === "open" || (name === "value" && element.closest(".wf-item")));
    Idiomorph.morph(byId("live"), fresh, { callbacks: { beforeAttributeUpdated: keepsOpen } });
    markStale(null);
  } catch {
    if (mine === latest) markStale("The server cannot be reached.");
  } finally {
    clearTimeout(slow);
  }
}

export async function keepLive() {
  // Back may bring a page from memory, with a form that no longer says what the page shows.
  addEventListener("pageshow", (event) => {
    byId("filter")?.reset();
    if (event.persisted) refresh();
  });
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  for (let took = 0; ; ) {
    // A page that is slow to make is asked for less often, but never so seldom as to miss the end of an outage.
    await new Promise((resolve) => setTimeout(resolve, Math.max(1000 * byId("live").dataset.every, Math.min(3 * took, 5000))));
    const began = performance.now();
    if (!document.hidden) await refresh();
    took = performance.now() - began;
  }
}
