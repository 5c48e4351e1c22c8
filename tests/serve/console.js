// Works the console as two operators would. browser.rs starts the server, and checks what came of it.

import assert from "node:assert/strict";
import { createHmac } from "node:crypto";
import { readFileSync } from "node:fs";
import { launch, logIn } from "./chromium.js";

/** @typedef {{ key: string, totp: string }} Operator */
/** @typedef {import("playwright-core").Page} Page */

/** @type {{ chromium: string, url: string, token: string, first: Operator, second: Operator, markup: string, notes: string }} */
const setting = JSON.parse(process.env.SETTING ?? "");
const { url, markup } = setting;

/** What an authenticator app would show, worked out apart from belay's own library. @param {Operator} operator */
function code({ totp }) {
  const bits = [...totp].map((letter) => "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567".indexOf(letter).toString(2).padStart(5, "0"));
  const key = Buffer.from(bits.join("").match(/.{8}/g)?.map((byte) => parseInt(byte, 2)) ?? []);
  const step = Buffer.alloc(8);
  step.writeBigUInt64BE(BigInt(Math.floor(Date.now() / 30_000)));
  const mac = createHmac("sha1", key).update(step).digest();
  return String((mac.readUInt32BE(mac.readUInt8(19) & 15) & 0x7fffffff) % 1e6).padStart(6, "0");
}

/** @param {string} tool @param {object} args @returns {Promise<{ result?: unknown, code?: string, approval?: string }>} */
async function call(tool, args) {
  const body = JSON.stringify({ tool, arguments: args, reason: markup });
  const answer = await fetch(`${url}/api/call`, { method: "POST", headers: { authorization: `Bearer ${setting.token}` }, body });
  return answer.json();
}

const browser = await launch(setting.chromium);
/** @type {string[]} */
const faults = [];

/** @param {Operator} operator @param {string} path @param {import("playwright-core").BrowserContextOptions} device */
async function openAs(operator, path, device) {
  const page = await (await browser.newContext(device)).newPage();
  page.setDefaultTimeout(30_000);
  page.on("pageerror", (error) => faults.push(error.message));
  page.on("console", (message) => /Content Security|Trusted/i.test(message.text()) && faults.push(message.text()));
  page.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));
  await logIn(page, url + path, operator.key);
  return page;
}

/** @param {Page} page @param {string} name */
const button = (page, name) => page.getByRole("button", { name, exact: true });

/** @param {Page} page @param {string} text @param {string} [within] */
const sees = (page, text, within = "body") => page.locator(within).getByText(text).first().waitFor();

/** @param {Page} page @param {string} within */
async function seesMarkupAsText(page, within) {
  await sees(page, "<img src=x onerror=", within);
  assert.equal(await page.locator("#planted, main img").count(), 0);
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth > innerWidth), false);
}

try {
  assert.equal((await call("shop_read-ticket", { id: "7" })).result, markup);
  const desk = await openAs(setting.second, "/#/approvals", { viewport: { width: 1280, height: 800 } });
  await sees(desk, "Nothing is waiting");

  // A held call shows up with no reload, and is approved by keyboard alone.
  const write = { path: "notes.md", content: `# Notes\n${markup}\u202e\n` };
  await call("files_write-file", write);
  await seesMarkupAsText(desk, ".diff .added");
  await sees(desk, "\\u{202e}", ".diff .added");
  await desk.keyboard.press("a");
  await desk.keyboard.press("Enter");
  await sees(desk, "is approved by on-call");
  assert.ok("result" in (await call("files_write-file", write)));
  assert.equal(readFileSync(setting.notes, "utf8"), write.content);

  await call("shop_send-mail", { to: ["a@example.com"], body: "first draft" });
  await desk.getByRole("link", { name: "shop_send-mail" }).click();
  await button(desk, "Edit…").click();
  await desk.getByLabel("Arguments, as JSON").fill('{"to": ["a@example.com"], "body": "second draft"}');
  await button(desk, "Preview").click();
  await sees(desk, "second draft", ".screen");
  await desk.keyboard.press("d");
  await desk.keyboard.type("not now\n");
  await sees(desk, "was denied by on-call");

  // The first person follows a notification's link on a phone.
  const refund = { order: "7", amount: "640.00" };
  const { approval } = await call("shop_refund", refund);
  const phone = await openAs(setting.first, `/#/approvals/${approval}`, { viewport: { width: 375, height: 720 }, isMobile: true, hasTouch: true });
  await seesMarkupAsText(phone, ".screen");
  await phone.getByLabel("Authenticator code").fill(code(setting.second));
  await button(phone, "Approve").tap();
  await sees(phone, "That code is wrong");
  await phone.getByLabel("Authenticator code").fill(code(setting.first));
  await button(phone, "Approve").tap();
  await sees(phone, "you have approved it already");
  assert.equal((await call("shop_refund", refund)).code, "pending-approval");

  await desk.getByRole("link", { name: "shop_refund" }).click();
  await sees(desk, "is approved by finance");
  await desk.getByLabel("Authenticator code").fill(code(setting.second));
  await button(desk, "Approve").click();
  await sees(desk, "is approved by finance and on-call");
  assert.deepEqual((await call("shop_refund", refund)).result, { id: "re_1" });

  for (const [key, text] of /** @type {const} */ ([["4", "asked for approval of shop_refund"], ["3", "1 file changed"], ["1", "640.00"]])) {
    await desk.keyboard.press(key);
    await sees(desk, text, "main");
    assert.ok(await button(desk, "Kill").isVisible());
  }
  await button(desk, "Kill").click();
  await button(desk, "Stop everything").click();
  await sees(desk, "Stopped everything");
  assert.equal((await call("shop_read-ticket", { id: "7" })).code, "stopped");
  await sees(phone, "Everything is stopped");

  await desk.getByRole("dialog").getByRole("link").click();
  await seesMarkupAsText(desk, ".timeline");
  await button(desk, "Roll back…").click();
  await sees(desk, "to restore");
  assert.equal(readFileSync(setting.notes, "utf8"), write.content);
  await desk.getByLabel("Also run the undo tools").check();
  await button(desk, "Roll back").click();
  await sees(desk, "Rolled back 1 path");

  await button(desk, "Close").click();
  await button(desk, "Resume…").click();
  await button(desk, "Resume").click();
  await sees(desk, "Resumed everything");
  assert.equal((await call("files_read-file", { path: "notes.md" })).result, "# Notes\n");

  for (const [verb, content] of /** @type {const} */ ([["Merge", markup], ["Discard", `${markup} again`]])) {
    assert.ok("result" in (await call("site_write-file", { path: "index.html", content })));
    await sees(desk, "Unmerged work on 1 path");
    await seesMarkupAsText(desk, ".diff .added");
    await button(desk, `${verb}…`).click();
    await button(desk, verb).click();
    await sees(desk, "What it did to 2 files");
  }

  await button(phone, "Your login").tap();
  await button(phone, "Log out").tap();
  await phone.getByLabel("Operator key").waitFor();
  assert.deepEqual(faults, []);
} finally {
  await browser.close();
}
