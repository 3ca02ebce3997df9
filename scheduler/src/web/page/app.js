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
const SLOW_ANSWER_MS = 3000;
const TYPING_PAUSE_MS = 250;

const [header, notice, main] = ["header", "#notice", "main"].map((it) => document.querySelector(it));
let caller, timer, slowTimer, shownSubject, turnedList;
let [turn, lastCost] = [0, 0];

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

function showStatus(view, isLive, problem) {
  drawHeader(view, isLive);
  render(notice, problem && h("p.callout.warning", "Not updating: ", prose(problem)));
}

// A draw that is under way will be dropped.
function nextTurn() {
  clearTimeout(timer);
  return ++turn;
}

async function draw() {
  const [myTurn, started, { view, params }] = [nextTurn(), performance.now(), current()];
  // A frozen scheduler breaks no connection. The wait goes on, since it may only be busy.
  slowTimer ??= setTimeout(() => showStatus(current().view, false, "the scheduler does not answer; still trying"), SLOW_ANSWER_MS);
  const subject = JSON.stringify([view, params.job, params.task, view === "node" && params.name]);
  let page, failure;
  try {
    caller ??= await get("caller");
    page = await (VIEWS.get(view) ?? overview)(params);
  } catch (error) {
    failure = error;
    if (!(error instanceof Failure)) console.error(error);
  }
  if (myTurn !== turn) return;
  clearTimeout(slowTimer);
  slowTimer = null;
  // What is on show stays through an outage.
  const isStale = failure?.mayPass && subject === shownSubject;
  showStatus(view, !failure, isStale && failure.message);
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
    if (turnedList?.getBoundingClientRect().top < 0) turnedList.scrollIntoView();
    turnedList = null;
  }
  closeHiddenLog();
  // A large cluster is asked less often, so that the page takes little of the scheduler's time.
  // One slow answer, as at the end of an outage, says nothing of its size.
  const cost = failure ? 0 : performance.now() - started;
  const gap = Math.min(LONGEST_GAP_MS, Math.max(LEAST_GAP_MS, 10 * Math.min(cost, lastCost)));
  lastCost = cost;
  if (!document.hidden && !failure?.isSignedOut) timer = setTimeout(draw, gap);
}

for (const event of ["hashchange", "refresh", "visibilitychange"]) addEventListener(event, draw);
// The address follows each key at once, so that no draw can put older text back in the field.
addEventListener("input", ({ target }) => {
  const firstPage = target.dataset.pages && { [target.dataset.pages]: null };
  history.replaceState(null, "", here({ [target.name]: target.value, ...firstPage }));
  nextTurn();
  timer = setTimeout(draw, TYPING_PAUSE_MS);
});
// Another page of a list is read from its top.
addEventListener("click", ({ target }) => (turnedList = target.closest(".pager a")?.closest("section")));
draw();
