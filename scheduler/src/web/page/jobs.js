import { get } from "./api.js";
import { h } from "./dom.js";
import { elapsed, time } from "./format.js";
import { badge, empty, pager, prose, section, table, tabs } from "./parts.js";
import { to } from "./route.js";

export const reasonOf = (it) => it.state !== "succeeded" && prose(it.reason);

export const jobTable = (jobs) =>
  jobs.length === 0 ? empty("No jobs here. `ranq run -- hostname` makes one.") : table(jobs, [
    ["Job", "lead", (job) => h("a.job", { href: to("job", { job: job.id }) }, h("small", job.id), h("span", job.name))],
    ["State", "tight", (job) => badge(job.state)],
    ["User", "tight.minor", (job) => job.user],
    ["Pool", "tight.minor", (job) => job.pool],
    ["Nodes", "tight.minor.figure", (job) => job.node_count],
    ["Submitted", "tight.minor.quiet", (job) => time(job.submitted_at)],
    ["Time", "tight.minor.figure", (job) => elapsed(job.started_at, job.ended_at)],
    ["Reason", "reason.quiet", reasonOf],
  ]);

export async function jobsView({ active, before }) {
  const { jobs, next } = await get("jobs", { active, before });
  const choice = tabs([["All", !active, { active: null, before: null }], ["Active", !!active, { active: 1, before: null }]]);
  return { title: "Jobs", body: section("Jobs", choice, jobTable(jobs), pager("before", next, "Newest first")) };
}
