// Usage: node browser.mjs PLAYWRIGHT_FOLDER
// Runs each line of stdin, a JSON string, as the body of an async function of `page`, in Chromium.
// Answers each with a line of JSON: its `result`, or its `error`.
import { existsSync } from "node:fs";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const { chromium } = createRequire(`${process.argv[2]}/`)("playwright-core");
const executablePath = process.env.PATH.split(":").map((folder) => `${folder}/chromium`).find(existsSync);
const browser = await chromium.launch({ executablePath });
const page = await browser.newPage({ viewport: { width: 1200, height: 800 } });
page.setDefaultTimeout(45000);
page.on("dialog", (dialog) => (globalThis.dialogs.push(dialog.message()), dialog.accept()));
globalThis.dialogs = [];

const AsyncFunction = (async () => {}).constructor;
for await (const line of createInterface({ input: process.stdin })) {
  const answer = await new AsyncFunction("page", JSON.parse(line))(page).then(
    (result) => ({ result: result ?? null }),
    async (error) => ({ error: `${error}\n${await page.locator("body").ariaSnapshot().catch(String)}` }),
  );
  console.log(JSON.stringify(answer));
}
await browser.close();
