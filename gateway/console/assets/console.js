// Live updates and keyboard shortcuts. Every page works without them.
"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const one = (selector) => document.querySelector(selector);
const parse = (html) => new DOMParser().parseFromString(html, "text/html");

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

// Runs `step` again a while after it ends. Browsers slow this down in a hidden tab.
async function repeat(pause, step) {
  for (;;) {
    await sleep(pause);
    await step().catch(() => {});
  }
}

// The same as `span` in present/hold.rs.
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

// A click is lost if its target is replaced between the press and the release.
// The wait is bounded, since a browser can miss a release, as under a context menu.
let pressedUntil = 0;
const isPress = (event) => !event.key || event.key === " ";
// A finger's click comes a moment after its release.
for (const [type, wait] of Object.entries({ pointerdown: 10000, keydown: 10000, pointerup: 100, pointercancel: 100, keyup: 100 })) {
  addEventListener(type, (event) => isPress(event) && (pressedUntil = Date.now() + wait));
}

async function endOfPress() {
  while (Date.now() < pressedUntil) await sleep(50);
}

// Every live update comes through here.
// A redirect means that the session has ended, and reloading leads to the sign-in page.
async function read(url) {
  const headers = { "x-live-update": "1" };
  const response = await fetch(url, { headers, redirect: "manual", signal: AbortSignal.timeout(15000) });
  if (response.type === "opaqueredirect") location.reload();
  if (!response.ok) throw new Error(`status ${response.status}`);
  const text = await response.text();
  await endOfPress();
  return text;
}

// The button says how many holds it would reject.
function countSelected() {
  const count = one("#all:checked")?.dataset.count ?? all("#queue [name=hold]:checked").length;
  if (one(".tray button")) one(".tray button").textContent = `Reject ${count} selected`;
}

function select(event) {
  if (event.target.id === "all") all("#queue [name=hold]").forEach((box) => (box.checked = event.target.checked));
  else if (!event.target.checked && one("#all")) one("#all").checked = false;
  countSelected();
}

function replaceChoices(fresh) {
  for (const list of all("select", fresh.querySelector("template").content)) {
    const old = one(`.sieve select[name=${list.name}]`);
    const known = new Set([...old.options].map((option) => option.value));
    old.append(...[...list.options].filter((option) => !known.has(option.value)));
  }
}

function replaceRows(queue, html) {
  const fresh = parse(html).body.firstElementChild;
  const ticked = new Set(all(":checked", queue).map((box) => box.value));
  const focused = document.activeElement;
  const rows = all("[data-row]").map((row) => row.id);
  const at = rows.indexOf(focused.closest("[data-row]")?.id);
  // "All" stays what it was when it was ticked, and does not take in the holds that came since.
  const every = one("#all:checked")?.parentElement;
  if (every) fresh.querySelector("#all")?.parentElement.replaceWith(every);
  queue.replaceChildren(fresh);
  replaceChoices(fresh);
  for (const box of all("[name=hold]", queue)) box.checked = ticked.has(box.value);
  countSelected();
  if (focused.id === "all") one("#all")?.focus();
  if (at < 0) return;
  // If the row has gone, the next takes the focus, or else the one before.
  const row = [...rows.slice(at), ...rows.slice(0, at).reverse()].map((id) => document.getElementById(id)).find(Boolean);
  (row?.querySelector(focused.localName) ?? row?.querySelector("[data-open]"))?.focus();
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
  report(false);
  countSelected();
  queue.addEventListener("change", select);
  repeat(1500, async () => {
    try {
      const { version } = queue.firstElementChild.dataset;
      const html = await read(`${queue.dataset.source}&version=${version}`);
      if (html) replaceRows(queue, html);
      report(false);
    } catch {
      report(true);
    }
  });
}

// The decision and the evidence are replaced. The call on the screen, and so its digest, never is.
async function refreshHold() {
  const { watch, live, page } = one("#verdict").dataset;
  if ((await read(watch)) === live) return;
  const fresh = parse(await read(page));
  const typed = all("#verdict input[id]").map((input) => [input.id, input.value]);
  const [focused, isOffering] = [document.activeElement.id, one("#offer")?.open];
  for (const old of all("[data-live]")) {
    const part = fresh.getElementById(old.id);
    if (part && part.dataset.live !== old.dataset.live) old.replaceWith(part);
  }
  for (const [id, value] of typed) if (one(`#${id}`)) one(`#${id}`).value = value;
  if (isOffering) one("#offer")?.setAttribute("open", "");
  document.getElementById(focused)?.focus();
}

async function followHold() {
  const isLost = await refreshHold().then(() => false, () => true);
  one("#stale").hidden = !isLost;
  one("#verdict").classList.toggle("stale", isLost);
}

// What is unfolded stays so, and the focus stays where it is.
function replaceKeeping(old, fresh) {
  const unfolded = all("details[open][id]", old).map((details) => details.id);
  const focused = document.activeElement.closest("[id]")?.id;
  const hadFocus = old.contains(document.activeElement);
  old.replaceWith(fresh);
  for (const id of unfolded) document.getElementById(id)?.setAttribute("open", "");
  const same = hadFocus && document.getElementById(focused);
  if (same) (same.matches("a") ? same : same.querySelector("summary, a"))?.focus({ preventScroll: true });
}

async function followStory() {
  const { watch, version } = one("#story").dataset;
  try {
    if ((await read(watch)) !== version) replaceKeeping(one("#story"), parse(await read(location.href)).querySelector("#story"));
    one("#stale").hidden = true;
  } catch {
    one("#stale").hidden = false;
  }
}

// Asks for the rest of a search until it ends. Following Stop, or any other link, ends that.
async function searchOn() {
  while (one("#stop")) {
    [one("#stop").hidden, one("#go-on").hidden] = [false, true];
    const html = await read(one("#go-on").href).catch(() => null);
    if (!html) return void ([one("#stop").hidden, one("#go-on").hidden] = [true, false]);
    replaceKeeping(one("#results"), parse(html).querySelector("#results"));
    history.replaceState(null, "", one("#results").dataset.saved);
  }
}

function prepareTrial(form) {
  // A large policy would not fit in one request, so only what was edited is sent.
  form.addEventListener("formdata", ({ formData }) => {
    for (const box of all("[data-unedited]")) if (box.value === box.defaultValue) formData.delete(box.name);
  });
  // The rules of the time depend on the calls that the boxes now name.
  for (const link of all("[data-rules]")) {
    link.addEventListener("click", () => {
      const filters = all(".filters input", form).map((input) => [input.name, input.value]);
      link.search = new URLSearchParams([...filters, ["rules", link.dataset.rules]]);
    });
  }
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
  a: () => (one("#all") ?? one("#queue [name=hold]"))?.click(),
  r: () => one(".tray input")?.focus({ preventScroll: true }),
  "/": () => {
    one(".sieve")?.setAttribute("open", "");
    one(".filters :is(select, input:not([type=hidden]))")?.focus();
  },
};

// No single key casts a vote: `a` and `r` only move the focus.
document.addEventListener("keydown", (event) => {
  const isTyping = event.target.matches("input:not([type=checkbox]), select, textarea");
  if (isTyping && event.key === "Escape") event.target.blur();
  if (event.key === "Enter" && isTyping && event.target.form?.id === "approval") {
    event.preventDefault();
    one(one("#offer")?.open ? "#grant" : '[data-focus-key="a"]')?.focus();
  }
  if (isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = CSS.escape(event.key);
  const [link, control] = [one(`[data-key="${key}"]`), one(`[data-focus-key="${key}"]`)];
  if (control?.id === "offer-title") one("#offer").open = true;
  if (link) link.click();
  else if (control) control.focus();
  else if (Object.hasOwn(shortcuts, event.key)) shortcuts[event.key]();
  else return;
  event.preventDefault();
});

one("#secret")?.select();
// A reload then goes to the next page, and does not send the form again.
if (one("#secret")) history.replaceState(null, "", one("#done").href);
if (history.length > 1) one("#back")?.removeAttribute("hidden");
one("#back")?.addEventListener("click", () => history.back());
tick();
repeat(1000, tick);
if (one("#queue")) followQueue(one("#queue"));
if (one("#verdict")) repeat(1000, followHold);
if (one("#story")) repeat(2000, followStory);
if (one("#trial")) prepareTrial(one("#trial"));
searchOn();
