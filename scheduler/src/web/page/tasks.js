// The tasks of an array or a sweep, with their values and their metrics.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, metric, number, pairs } from "./format.js";
import { reasonOf } from "./jobs.js";
import { badge, bar, empty, legend, pager, section, table, tabs } from "./parts.js";
import { here, pageStart, to } from "./route.js";

const STATES = ["succeeded", "running", "failed", "cancelled", "queued"];
// A task's own page has all of its metrics.
const MOST_METRICS = 8;

// A click sorts by it, lowest first; a second puts the highest first; and a third ends the sorting.
function metricColumn(name, { sort, descending }) {
  const isChosen = name === sort;
  const next = isChosen && descending ? { sort: null, descending: null } : { sort: name, descending: isChosen ? 1 : null };
  const heading = h("a", { key: name, href: here({ ...next, from: null }), title: "Sort by this" }, name, isChosen && (descending ? " ↓" : " ↑"));
  const show = ({ metrics }) => Object.hasOwn(metrics, name) && [h("small.label", `${name} `), metric(metrics[name])];
  return [heading, "tight.figure", show];
}

export async function taskSection({ id: job, tasks: counts }, params) {
  const { failed, sort, descending } = params;
  const { tasks, next } = await get("tasks", { job, from: pageStart("from"), failed, sort, descending });
  const states = STATES.filter((state) => counts[state] > 0);
  const names = [...new Set(tasks.flatMap((task) => Object.keys(task.metrics)))].sort();
  const shownNames = [...new Set([...names.slice(0, MOST_METRICS), sort].filter(Boolean))];
  const none = failed ? "No task has failed." : "No task has started.";
  const anew = { from: null, sort: null, descending: null };
  return section(count(counts.total, "task"),
    tabs([["Started", !failed, { ...anew, failed: null }], ["Failed", !!failed, { ...anew, failed: 1 }]]),
    h("div.card.padded",
      bar(states.map((state) => [state, counts[state], state])),
      legend(states.map((state) => [state, state, h("b", number(counts[state]))]))),
    tasks.length === 0 ? empty(none) : table(tasks, (it) => it.index, [
      ["Task", "tight", (it) => h("a", { href: to("job", { job, task: it.index }) }, `Task ${it.index}`)],
      ["State", "tight", (it) => badge(it.state)],
      ["Attempts", "tight.minor.figure", (it) => it.attempt_count],
      ["Variables", "", (it) => pairs(it.variables)],
      ...shownNames.map((name) => metricColumn(name, params)),
      ["Reason", "reason.quiet", reasonOf],
    ]),
    pager("from", next));
}
