// Draws the view that the address names, again and again while the page is in sight.

import { Failure, get } from "./api.js";
import { h, printable, render } from "./dom.js";
import { eventsView } from "./events.js";
import { jobView } from "./job.js";
import { jobsView } from "./jobs.js";
import { closeHiddenLog } from "./log.js";
import { overview } from "./map.js";
import { nodeView } from "./node.js";
import { prose } from "./parts.js";
import { current, here, to } from "./route.js";

const VIEWS = new Map([["jobs", jobsView], ["job", jobView], ["node", nodeView], ["events", eventsView]]);
const LEAST_GAP_MS = 2000;
const LONGEST_GAP_MS = 20_000;

const [header, notice, main] = ["header", "#notice", "main"].map((it) => document.querySelector(it));
let caller, timer, shownSubject;
let turn = 0;

function drawHeader(view, isLive) {
  const tab = (label, target, ...others) =>
    h("a", { href: to(target), "aria-current": [target, ...others].includes(view) }, label);
  render(header, h("div",
    h("a.brand", { href: to("") }, h("img", { src: "icon.svg", alt: "" }), "ranq"),
    h("nav", tab("Overview", "", "node"), tab("Jobs", "jobs", "job"), tab("Events", "events")),
    h(isLive ? "span.caller.live" : "span.caller", { title: isLive ? "Up to date" : "Not updating" }, caller?.name)));
}

function explain(failure) {
  const [title, text] = failure.isSignedOut
    ? ["Not signed in", "The sign-in has ended. To sign in again, run `ranq dashboard`."]
    : ["Nothing to show", failure.message];
  return { title, body: h("div.message", h("h1", title), h("p", prose(text))) };
}

async function draw() {
  clearTimeout(timer);
  const [myTurn, started, { view, params }] = [++turn, performance.now(), current()];
  const subject = JSON.stringify([view, params.job, params.task, params.name]);
  let page, failure;
  try {
    caller ??= await get("caller");
    page = await (VIEWS.get(view) ?? overview)(params);
  } catch (error) {
    failure = error;
    if (!(error instanceof Failure)) console.error(error);
  }
  if (myTurn !== turn) return;
  // What is on show stays through an outage.
  const isStale = failure?.mayPass && subject === shownSubject;
  drawHeader(view, !failure);
  render(notice, isStale && h("p.callout.warning", "Not updating: ", prose(failure.message)));
  if (!isStale) {
    page ??= explain(failure);
    if (subject !== shownSubject) {
      main.replaceChildren();
      scrollTo(0, 0);
    }
    shownSubject = subject;
    document.title = `${printable(page.title)} · ranq`;
    render(main, page.body);
    page.onShown?.();
  }
  closeHiddenLog();
  // A large cluster is asked less often, so that the page takes little of the scheduler's time.
  const gap = Math.min(LONGEST_GAP_MS, Math.max(LEAST_GAP_MS, 10 * (performance.now() - started)));
  if (!document.hidden && !failure?.isSignedOut) timer = setTimeout(draw, gap);
}

for (const event of ["hashchange", "refresh", "visibilitychange"]) addEventListener(event, draw);
// A field stands for the parameter of its name.
let typing;
addEventListener("input", ({ target }) => {
  clearTimeout(typing);
  typing = setTimeout(() => location.replace(here({ [target.name]: target.value })), 250);
});
draw();
