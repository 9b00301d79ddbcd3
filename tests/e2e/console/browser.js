// Runs each line of its input as a step in headless Chromium, and answers with a line of JSON.
"use strict";

const fs = require("node:fs");
const path = require("node:path");
const readline = require("node:readline");
const axe = require("axe-core");
const { chromium } = require("playwright-core");

const [baseURL, patience] = process.argv.slice(2);
const AsyncFunction = (async () => {}).constructor;
const views = {
  phone: { size: { width: 360, height: 740 }, colorScheme: "dark" },
  desktop: { size: { width: 1200, height: 760 }, colorScheme: "light" },
};

async function main() {
  const candidates = process.env.PATH.split(path.delimiter).map((dir) => path.join(dir, "chromium"));
  const browser = await chromium.launch({
    executablePath: candidates.find(fs.existsSync),
    timeout: Number(patience),
    args: [
      "--disable-gpu",
      "--disable-quic",
      "--disable-background-networking",
      "--disable-component-update",
      "--disable-sync",
      "--no-proxy-server",
      "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
    ],
  });
  const folder = process.env.TOLLHOUSE_SCREENSHOTS;
  const viewport = views.desktop.size;
  const page = await browser.newPage({ baseURL, viewport, deviceScaleFactor: folder ? 1.5 : 1 });
  page.setDefaultTimeout(Number(patience));

  const faults = [];
  page.on("pageerror", (error) => faults.push(error.stack));
  page.on("dialog", (dialog) => faults.push(`a dialog: ${dialog.message()}`) && dialog.dismiss());
  page.on("console", (said) => /Content.Security.Policy/i.test(said.text()) && faults.push(said.text()));

  async function inEachView(look) {
    const found = [];
    await page.waitForLoadState();
    for (const [name, { size, colorScheme }] of Object.entries(views)) {
      await page.setViewportSize(size);
      await page.emulateMedia({ colorScheme });
      found.push(...(await look(name)));
    }
    return found;
  }

  async function findings(view) {
    if (!(await page.evaluate("'axe' in window"))) await page.evaluate(axe.source);
    const found = await page.evaluate(async () => {
      const { violations } = await axe.run({ resultTypes: ["violations"], preload: false });
      const serious = violations.filter(({ impact }) => ["serious", "critical"].includes(impact));
      const found = serious.flatMap(({ id, nodes }) => nodes.map((node) => `${id} ${node.html}`));
      const isTooWide = document.documentElement.scrollWidth > innerWidth;
      return isTooWide ? [...found, "wider than the screen"] : found;
    });
    return found.map((finding) => `${view} ${page.url()}: ${finding}`);
  }

  async function screenshots(name) {
    if (!folder) return;
    await inEachView(async (view) => {
      const file = path.join(folder, `${name}-${view}.png`);
      await page.screenshot({ path: file, fullPage: true, caret: "initial" });
      return [];
    });
  }

  const scope = { page, inEachView, findings, screenshots };
  for await (const line of readline.createInterface({ input: process.stdin })) {
    try {
      const step = new AsyncFunction(...Object.keys(scope), JSON.parse(line));
      const value = await step(...Object.values(scope));
      if (faults.length > 0) throw new Error(faults.join("\n"));
      console.log(JSON.stringify({ value }));
    } catch (error) {
      const shown = await page.innerText("body", { timeout: 5000 }).catch(() => "");
      console.log(JSON.stringify({ error: `${error.message}\n${page.url()} shows:\n${shown.slice(0, 4000)}` }));
    }
  }
  await browser.close();
}

main();
