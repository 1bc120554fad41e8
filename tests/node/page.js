// Uses the example's page in Chromium, through a balancer in front of two workers.
import assert from "node:assert/strict";
import { once } from "node:events";
import http from "node:http";
import { json } from "node:stream/consumers";
import { chromium } from "playwright-core";

let { workers, browser: executablePath, photo, screenshots } = await json(process.stdin);

let requests = 0;
let writer; // The worker that took the latest question.
const balancer = http.createServer((request, response) => {
  const { method, url, headers } = request;
  const worker = workers[requests++ % workers.length];
  if (url === "/api/chat") writer = worker;
  // A reply is followed through another worker than the one that writes it.
  const target = url.endsWith("/stream") ? (workers.find((each) => each !== writer) ?? worker) : worker;
  const onward = http.request(target.address + url, { method, headers, agent: false }, (answer) => {
    response.writeHead(answer.statusCode, answer.headers).flushHeaders();
    answer.on("error", () => response.destroy()).pipe(response);
  });
  request.pipe(onward.on("error", () => response.destroy()));
  response.on("close", () => onward.destroy());
});
await once(balancer.listen(0, "127.0.0.1"), "listening");

const quiet = ["gpu", "quic", "background-networking", "component-update", "sync"];
const browser = await chromium.launch({ executablePath, args: quiet.map((name) => `--disable-${name}`) });
const page = await browser.newPage({ viewport: { width: 860, height: 560 } });
const faults = [];
page.on("pageerror", (error) => faults.push(error.message));

const button = (name) => page.getByRole("button", { name, exact: true }).last();
const reply = page.locator("article.assistant").last();
const shows = (text, where = reply) => where.getByText(text).first().waitFor();
const idle = () => page.locator("main[aria-busy=false]").waitFor();
const shoot = (name) => page.screenshot({ path: `${screenshots}/${name}.png` });
const words = (count) => Array.from({ length: count }, (_, n) => `w${n}`).join(" ");
async function say(text) {
  await idle();
  await page.getByLabel("Message").fill(text);
  await button("Send").click();
}
async function newChat() {
  await page.getByText("New chat").click();
  await page.locator("article").first().waitFor({ state: "detached" });
}

try {
  await page.goto(`http://127.0.0.1:${balancer.address().port}/`);

  const long = `Plan a week in the Douro valley: ${words(2000)}`; // It never gets to its end.
  await say(long);
  await shows("w3 ");
  await page.reload();
  await shows("w3 ");
  const [latest] = (await reply.locator("p").innerText()).match(/\d+(?=\s*$)/);
  await shows(`w${Number(latest) + 10} `);
  await button("Stop").click();
  await shows("Stopped");
  const said = await page.locator("article.assistant p").allInnerTexts();
  assert.deepEqual(said, [`You said: ${long}`.slice(0, said[0].length)]);

  await newChat();
  await say("Book the night train");
  await button("Deny").click();
  await shows("did not allow");
  await shows("Denied");

  await newChat();
  await page.locator("input[type=file]").setInputFiles(photo);
  await shows("1 photo", page);
  await say("Where is this?");
  await shows("Where is this?");
  await idle();
  page.once("dialog", (dialog) => dialog.accept("Which coast is this?"));
  await button("Edit").click();
  await shows("[a photo] Which coast is this?");
  await shows("2/2", page.locator("article.user"));
  for (const place of ["2/2", "3/3"]) {
    await button("Regenerate").click();
    await shows(place);
  }
  await button("Previous").click();
  await shows("2/3");
  await page.waitForFunction(() => document.querySelector("article img").naturalWidth > 0);

  await say("Book the 07:40 to Porto");
  await button("Approve").waitFor();
  await page.reload();
  await button("Approve").click({ trial: true });
  await page.mouse.move(0, 0);
  await shoot("approval");
  await button("Approve").click();
  await shows("seat 21");
  await idle();
  assert.deepEqual(await reply.locator("p").allInnerTexts(), ["I can book that.", "Booked: coach 4, seat 21."]);
  assert.equal(await page.locator("article").count(), 4);
  await shoot("approved");

  await newChat();
  await say(`<b>Bold</b> ${long}`);
  await shows("w3 ");
  for (const where of [reply, page.locator("nav")]) await shows("<b>Bold</b>", where);
  workers = workers.filter((worker) => worker !== writer);
  process.kill(writer.pid, "SIGKILL");
  await page.getByText("The reply broke off.").waitFor({ timeout: 50_000 });
  await shows("Broke off");
  await shows("w3 ");
  await shoot("killed");
  await button("Try again").click();
  await page.getByText("Broke off", { exact: true }).waitFor({ state: "detached" });
  await shows("w3 ");
  await button("Stop").click();
  await shows("2/2");
  assert.equal(await page.getByRole("alert").count(), 0);
} catch (error) {
  await shoot("failure");
  throw error;
} finally {
  await browser.close();
  balancer.close().closeAllConnections();
}
console.log(JSON.stringify({ faults }));
