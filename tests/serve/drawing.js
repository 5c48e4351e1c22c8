// Prints the seconds that each page of the console takes to appear, as JSON. belay-bench runs it.

import assert from "node:assert/strict";
import { launch, logIn } from "./chromium.js";

/** @type {{ chromium: string, url: string, key: string, rounds: number, pages: [path: string, text: string][] }} */
const setting = JSON.parse(process.env.SETTING ?? "");

/** Runs in the page: from a change of address to the frame that first shows the text. @param {[string, string]} wanted */
async function timeOpening([path, text]) {
  const frame = () => new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
  const main = /** @type {HTMLElement} */ (document.querySelector("main"));
  main.replaceChildren();
  history.replaceState(null, "", "#/blank");
  await frame();
  const began = performance.now();
  location.hash = path;
  while (!main.textContent.includes(text)) {
    if (performance.now() - began > 30_000) throw new Error(`${path} never showed ${text}`);
    await new Promise((next) => setTimeout(next));
  }
  await frame();
  return (performance.now() - began) / 1000;
}

const browser = await launch(setting.chromium);
try {
  const page = await browser.newPage({ viewport: { width: 1280, height: 800 } });
  await logIn(page, setting.url, setting.key);
  await page.getByRole("navigation", { name: "Pages" }).waitFor();
  page.on("pageerror", assert.ifError);
  const seconds = [];
  for (const wanted of setting.pages) {
    const rounds = [];
    while (rounds.length < setting.rounds) rounds.push(await page.evaluate(timeOpening, wanted));
    seconds.push(rounds);
  }
  console.log(JSON.stringify(seconds));
} finally {
  await browser.close();
}
