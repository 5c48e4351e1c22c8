// Opening the console in headless Chromium.

import { chromium } from "playwright-core";

const args = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"];

/** @param {string} executablePath */
export const launch = (executablePath) => chromium.launch({ executablePath, args });

/** @param {import("playwright-core").Page} page @param {string} url @param {string} key */
export async function logIn(page, url, key) {
  await page.goto(url);
  await page.getByLabel("Operator key").fill(key);
  await page.keyboard.press("Enter");
}
