// Keeps a page up to date. The server draws it again, and Idiomorph changes only what differs, so that focus,
// scrolling and what is being typed all stay.

const SLOW_MS = 3000;
const GIVE_UP_MS = 15000;
const byId = (id) => document.getElementById(id);

// Each is given the new content before it is merged in.
export const decorators = [];
// Each is called after that.
export const followers = [];
let latest = 0;

export function say(id, text) {
  Object.assign(byId(id), { hidden: !text, textContent: text ?? "" });
}

function markStale(cause) {
  say("stale", cause && !byId("problem") && `This page is not up to date, and keeps trying. ${cause}`);
  byId("live").classList.toggle("stale", Boolean(cause));
}

// It throws an error that a person can read.
export async function request(url, options, ifUnanswered) {
  const response = await fetch(location.origin + url, { redirect: "manual", ...options }).catch(() => {
    throw new Error(ifUnanswered);
  });
  const isSignedOut = response.type === "opaqueredirect" || response.status === 401;
  if (isSignedOut) throw new Error("You are no longer signed in. Reload the page to sign in again.");
  return response;
}

// A click that is on its way must land on the row that it was meant for.
function wouldMoveTarget(fresh) {
  const row = document.querySelector("#live tr[id] :is(a, button):hover")?.closest("tr");
  return row && fresh.querySelector(`#${CSS.escape(row.id)}`)?.rowIndex !== row.rowIndex;
}

export async function refresh({ isUnasked } = {}) {
  const mine = ++latest;
  const slow = setTimeout(() => mine === latest && markStale("The server has not answered."), SLOW_MS);
  try {
    const options = { headers: { Accept: "text/html" }, signal: AbortSignal.timeout(GIVE_UP_MS) };
    const response = await request(location.pathname + location.search, options, "The server cannot be reached.");
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
    if (mine !== latest) return;
    if (!response.ok) return markStale(fresh?.querySelector("h1").textContent ?? `${response.status} ${response.statusText}`);
    if (byId("problem")) return location.reload();
    if (isUnasked && wouldMoveTarget(fresh)) return markStale(null);
    for (const decorate of decorators) decorate(fresh);
    const keepsOpen = (name, element) => !(name === "open" || (name === "value" && element.name === "at"));
    Idiomorph.morph(byId("live"), fresh, { callbacks: { beforeAttributeUpdated: keepsOpen } });
    markStale(null);
    for (const follow of followers) follow();
  } catch (error) {
    if (mine === latest) markStale(error.message);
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
    if (!document.hidden) await refresh({ isUnasked: true });
    took = performance.now() - began;
  }
}
