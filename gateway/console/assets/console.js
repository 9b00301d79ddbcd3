// Live updates and keyboard shortcuts. Every page works without them.
"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const one = (selector) => document.querySelector(selector);
const parse = (html) => new DOMParser().parseFromString(html, "text/html");

// Runs `step` again a while after it ends. Browsers slow this down in a hidden tab.
async function repeat(pause, step) {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, pause));
    await step().catch(() => {});
  }
}

// The same as `span` in approval/view.rs.
function span(seconds) {
  if (seconds < 60) return `${seconds} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} days`;
}

// Times count on from what the server said, since this device's clock may be wrong.
const firstSeen = new WeakMap();
async function tick() {
  for (const time of all("time[data-seconds]")) {
    if (!firstSeen.has(time)) firstSeen.set(time, Date.now());
    const passed = Math.round((Date.now() - firstSeen.get(time)) / 1000);
    const seconds = Number(time.dataset.seconds);
    time.textContent = span(seconds > 0 ? Math.max(seconds - passed, 0) : passed - seconds);
  }
}

// A redirect means that the session has ended, and reloading leads to the sign-in page.
async function read(url) {
  const response = await fetch(url, { redirect: "manual", signal: AbortSignal.timeout(15000) });
  if (response.type === "opaqueredirect") location.reload();
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.text();
}

function followQueue(queue) {
  const status = one("#live");
  const report = (isLost) => {
    const { total } = queue.firstElementChild.dataset;
    const text = isLost ? "Out of date: the gateway does not answer" : `${total} pending, live`;
    if (status.textContent !== text) status.textContent = text;
    status.classList.toggle("lost", isLost);
    document.title = `${total === "0" ? "" : `(${total}) `}Queue · Tollhouse`;
  };
  const replace = (html) => {
    const ticked = new Set(all(":checked", queue).map((box) => box.value));
    const focused = document.activeElement;
    const row = focused.closest("[data-row]")?.id;
    queue.replaceChildren(parse(html).body.firstElementChild);
    for (const box of all("[type=checkbox]", queue)) box.checked = ticked.has(box.value);
    if (row) document.getElementById(row)?.querySelector(focused.localName)?.focus();
  };
  report(false);
  repeat(1500, async () => {
    try {
      const { version } = queue.firstElementChild.dataset;
      const html = await read(`${queue.dataset.source}&version=${version}`);
      if (html) replace(html);
      report(false);
    } catch {
      report(true);
    }
  });
}

// Only the decision is replaced. The call on the screen, and so its digest, never changes.
async function followVerdict() {
  const old = one("#verdict");
  if ((await read(old.dataset.watch)) === old.dataset.version) return;
  const fresh = parse(await read(location.pathname)).querySelector("#verdict");
  const [reason, focused] = [one("#reason")?.value ?? "", document.activeElement.id];
  old.replaceWith(fresh);
  if (one("#reason")) one("#reason").value = reason;
  document.getElementById(focused)?.focus();
}

function step(by) {
  const rows = all("[data-row]");
  const at = rows.indexOf(document.activeElement.closest("[data-row]"));
  rows[Math.max(0, Math.min(at + by, rows.length - 1))]?.querySelector("[data-open]")?.focus();
}

const shortcuts = {
  j: () => step(1),
  k: () => step(-1),
  x: () => document.activeElement.closest("[data-row]")?.querySelector("[type=checkbox]")?.click(),
  a: () => {
    const boxes = all("#queue [type=checkbox]");
    const tick = boxes.some((box) => !box.checked);
    for (const box of boxes) box.checked = tick;
  },
  r: () => one(".tray input")?.focus(),
  "/": () => {
    one(".sieve")?.setAttribute("open", "");
    one(".filters :is(select, input:not([type=hidden]))")?.focus();
  },
};

// No single key casts a vote: `a` and `r` only move the focus.
document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input:not([type=checkbox]), select, textarea");
  if (isTyping && event.key === "Escape") event.target.blur();
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = CSS.escape(event.key);
  const [link, control] = [one(`[data-key="${key}"]`), one(`[data-focus-key="${key}"]`)];
  if (link) link.click();
  else if (control) control.focus();
  else if (Object.hasOwn(shortcuts, event.key)) shortcuts[event.key]();
  else return;
  event.preventDefault();
});

one("#secret")?.select();
if (history.length > 1) one("#back")?.removeAttribute("hidden");
one("#back")?.addEventListener("click", () => history.back());
tick();
repeat(1000, tick);
if (one("#queue")) followQueue(one("#queue"));
if (one("#verdict")) repeat(1500, followVerdict);
