// One job, or one task of a job that has many.

import { get } from "./api.js";
import { h } from "./dom.js";
import { recentEvents } from "./events.js";
import { filesSection } from "./files.js";
import { asDrawn, duration, elapsed, metric, millisBetween, number, pairs, time } from "./format.js";
import { reasonOf } from "./jobs.js";
import { logSection } from "./log.js";
import { badge, bar, facts, legend, nodeLink, paged, prose, section, spaced, table, warnings } from "./parts.js";
import { useSection } from "./plots.js";
import { here, to } from "./route.js";
import { taskSection } from "./tasks.js";

const nodeList = (nodes) => [
  spaced(nodes.slice(0, 8).map(nodeLink)),
  nodes.length > 8 && h("small", ` and ${number(nodes.length - 8)} more`),
];

function waiting(job, why) {
  const start = why.estimated_start_at && `It should start by ${time(why.estimated_start_at)}.`;
  return h("div.callout", h("b", "Why it waits"),
    [job.reason, ...why.details, start].filter(Boolean).map((line) => h("p", prose(line))));
}

function failure({ reason, cause }) {
  const whose = cause.rank === null ? "" : ` of rank ${cause.rank}`;
  return h("div.callout.failure", h("b", { node: "A node's fault", job: "The job's fault" }[cause.fault] ?? "The cause is not known yet"),
    h("p", prose(reason)),
    cause.last_lines.length > 0 && [
      h("small", `Last lines of stderr${whose} on `, nodeLink(cause.node)),
      h("pre", cause.last_lines.map(asDrawn).join("\n")),
    ]);
}

function standing(job, why) {
  if (why) return waiting(job, why);
  if (job.cause) return failure(job);
  return reasonOf(job) && job.reason && h("p.lede", prose(job.reason));
}

const earlierStanding = (job, attempt) => h("div.callout", h("b", `Attempt ${attempt.number} of ${job.attempts.length}`),
  h("p", prose(attempt.reason)),
  h("p", h("a", { href: here({ attempt: null, files: null, rank: null }) }, "The job now"), " ", badge(job.state)));

function phases(attempt) {
  const spans = attempt.phases.map((it) => [it.phase, it.duration_ms ?? millisBetween(it.started_at, attempt.ended_at)]);
  return spans.length > 0 && h("div.card.padded",
    bar(spans.map(([phase, ms]) => [`phase-${phase}`, Math.max(ms, 1), phase])),
    legend(spans.map(([phase, ms]) => [`phase-${phase}`, phase, h("b", duration(ms))])));
}

function attemptTable(attempts, chosen) {
  const link = (it) => h("a", { href: here({ attempt: it.number, files: null, rank: null }), "aria-current": it === chosen }, `Attempt ${it.number}`);
  return attempts.length > 1 && paged("attempts", [...attempts].reverse(), 10, (page) => table(page, (it) => it.number, [
    ["Attempt", "tight", link],
    ["State", "tight", (it) => badge(it.state)],
    ["Nodes", "minor", (it) => nodeList(it.nodes)],
    ["Started", "tight.minor.quiet", (it) => time(it.started_at)],
    ["Time", "tight.figure", (it) => elapsed(it.started_at, it.ended_at)],
    ["Reason", "reason.quiet", reasonOf],
  ]));
}

// One row for each run of ranks that fared alike.
function rankTable(ranks) {
  const runs = [];
  for (const rank of ranks) {
    const run = runs.at(-1);
    if (["node", "state", "exit_code"].every((field) => run?.[field] === rank[field])) run.last = rank.rank;
    else runs.push({ ...rank, last: rank.rank });
  }
  return ranks.length > 1 && paged("ranks", runs, 16, (page) => table(page, (run) => run.rank, [
    ["Rank", "tight", (run) => (run.last === run.rank ? run.rank : `${run.rank}–${run.last}`)],
    ["Node", "tight", (run) => nodeLink(run.node)],
    ["State", "tight", (run) => badge(run.state)],
    ["Exit", "quiet", (run) => (run.signal === null ? run.exit_code : `signal ${run.signal}`)],
  ]));
}

// `result` is the job, or one of its earlier attempts.
const summary = (job, attempt, result) => facts([
  ["User", job.user],
  ["Pool", job.pool],
  ["Nodes", attempt && nodeList(attempt.nodes)],
  ["Submitted", time(job.submitted_at)],
  ["Started", time(result.started_at)],
  ["Time", elapsed(result.started_at, result.ended_at)],
  ["Exit code", result.exit_code],
  ["Variables", pairs(job.variables)],
  ["Metrics", result === job && Object.entries(job.metrics).map(([name, value]) => `${name}=${metric(value)}`).join(" ")],
  ["Priority", job.priority || null],
  ["Image", job.spec?.image],
  ["Output folder", job.output_folder],
]);

export async function jobView(params) {
  const { job, command, why } = await get("job", { job: params.job, task: params.task });
  const chosen = job.attempts.find((it) => String(it.number) === params.attempt);
  const attempt = chosen ?? job.attempts.at(-1);
  // While a job waits for its retry, even its last attempt is over.
  const result = chosen && (chosen !== job.attempts.at(-1) || job.state === "queued") ? chosen : job;
  const address = { job: job.id, task: params.task, attempt: attempt?.number };
  const [tasks, use, events] = await Promise.all([
    job.tasks && taskSection(job, params),
    attempt && useSection(address),
    !params.task && recentEvents({ job: job.id }),
  ]);
  const log = attempt && logSection(address, attempt, params);
  const ofAttempt = job.attempts.length > 1 && h("small", `of attempt ${attempt.number}`);
  return {
    title: `${job.id} ${job.name}`,
    onShown: log?.onShown,
    body: [
      h("div.title", h("h1", job.name), badge(result.state),
        h("small", params.task ? [`task ${params.task} of `, h("a", { href: to("job", { job: job.id }) }, `job ${job.id}`)] : `job ${job.id}`)),
      h("div", result === job ? standing(job, why) : earlierStanding(job, result)),
      warnings(job.warnings),
      summary(job, attempt, result),
      section("Attempts", null, attemptTable(job.attempts, attempt)),
      h("div", tasks, attempt && [
        section("Phases", ofAttempt, phases(attempt)),
        use,
        log.section,
        filesSection({ ...address, attempt: chosen?.number }, job, params),
        section("Ranks", ofAttempt, rankTable(attempt.ranks)),
      ]),
      section("Command", null, h("div.card.padded", h("pre", command),
        h("details", h("summary", "The whole job file"), h("pre", JSON.stringify(job.spec, null, 2))))),
      events,
    ],
  };
}
