import { Failure, get } from "./api.js";
import { h } from "./dom.js";
import { elapsed, time } from "./format.js";
import { badge, empty, field, pager, prose, section, table, warnings } from "./parts.js";
import { pageStart, to } from "./route.js";

const STATES = ["active", "queued", "preparing", "running", "finishing", "succeeded", "failed", "cancelled"];

export const reasonOf = (it) => it.state !== "succeeded" && prose(it.reason);

export const jobTable = (jobs) =>
  jobs.length === 0 ? empty("No jobs here. `ranq run -- hostname` makes one.") : table(jobs, (job) => job.id, [
    ["Job", "lead", (job) => h("a.job", { href: to("job", { job: job.id }) }, h("small", job.id), h("span", job.name))],
    ["State", "tight", (job) => badge(job.state)],
    ["User", "tight.minor", (job) => job.user],
    ["Pool", "tight.minor", (job) => job.pool],
    ["Nodes", "tight.minor.figure", (job) => job.node_count],
    ["GPUs", "tight.minor.figure", (job) => job.gpus || null],
    ["Submitted", "tight.minor.quiet", (job) => time(job.submitted_at)],
    ["Time", "tight.minor.figure", (job) => elapsed(job.started_at, job.ended_at)],
    ["Reason", "reason.quiet", reasonOf],
  ]);

function searchFields() {
  const common = (label) => ({ "aria-label": label, "data-pages": "before" });
  const text = (name, label, placeholder = label) => field("input", name, { type: "search", placeholder, ...common(label) });
  return h("div.search", { role: "search" },
    text("name", "Name"),
    field("select", "state", common("State"), h("option", { value: "" }, "Any state"), STATES.map((value) => h("option", { value }, value))),
    text("user", "User"),
    text("pool", "Pool"),
    text("node", "Node"),
    text("since", "Since", "Since, such as 2d"));
}

// The fields stay in place when the search is refused, since it may be half typed.
async function results(filters) {
  try {
    const { jobs, next } = await get("jobs", { ...filters, before: pageStart("before") });
    const isSearch = Object.values(filters).some(Boolean);
    const none = next ? "No job on this page matches. The next page has older ones." : "No job matches.";
    return [jobs.length === 0 && isSearch ? empty(none) : jobTable(jobs), pager("before", next, "Newest first")];
  } catch (error) {
    if (!(error instanceof Failure) || error.mayPass || error.isSignedOut) throw error;
    return warnings([error.message]);
  }
}

export async function jobsView({ name, state, user, pool, node, since }) {
  const filters = Object.entries({ name, state, user, pool, node, since }).map(([key, text]) => [key, text?.trim()]);
  return { title: "Jobs", body: section("Jobs", null, searchFields(), await results(Object.fromEntries(filters))) };
}
