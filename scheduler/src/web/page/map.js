// The overview: pools as a map of GPUs, what is out of service and why, and the queue.

import { get } from "./api.js";
import { h, printable } from "./dom.js";
import { count, number } from "./format.js";
import { jobTable } from "./jobs.js";
import { bar, empty, field, legend, nodeBadges, nodeLink, nodeStates, paged, prose, section, spaced, table } from "./parts.js";
import { to } from "./route.js";

// A larger pool gets a square for each node.
const MOST_CARDS = 48;
const RECENT_ROWS = 10;
const LEGEND = [["used", "in use"], ["free", "free"], ["drained", "drained"], ["faulty", "faulty or lost"], ["away", "off or starting"]];
// What a node's unused GPUs and CPUs count as.
const SPARE = { ready: "free", drained: "drained", unhealthy: "faulty", lost: "faulty" };

const spare = (node) => SPARE[node.state] ?? "away";
const sum = (nodes, field) => nodes.reduce((total, node) => total + node[field], 0);
const freeOf = (nodes, what) =>
  nodes.reduce((total, node) => total + (node.state === "ready" ? Math.max(0, node[what] - node[`${what}_used`]) : 0), 0);
const usage = (node) => (node.gpus ? `${node.gpus_used}/${node.gpus} GPUs` : `${node.cpus_used}/${node.cpus} CPUs`);

// The scheduler tells how many GPUs are in each state, and not which.
export function cells(node) {
  if (!node.gpus) return bar([["used", node.cpus_used], [spare(node), Math.max(node.cpus, 1) - node.cpus_used]]);
  const used = node.state === "lost" ? 0 : node.gpus_used;
  const rest = node.gpus_broken && node.state === "unhealthy" ? "idled" : spare(node);
  const kind = (at) => (at >= node.gpus - node.gpus_broken ? "faulty" : at < used ? "used" : rest);
  return h("div.cells", Array.from({ length: node.gpus }, (_, at) => h(`i.${kind(at)}`)));
}

const card = (node) =>
  h("a.card.node", { key: node.name, href: to("node", { name: node.name }), title: printable(node.reason) },
    h("div", h("b", node.name), node.state === "ready" ? h("small", usage(node)) : nodeBadges(node)),
    cells(node));

function square(node) {
  const share = node.gpus ? node.gpus_used / node.gpus : node.cpus_used / Math.max(node.cpus, 1);
  const title = printable(`${node.name}: ${nodeStates(node)}, ${usage(node)}${node.reason && `; ${node.reason}`}`);
  const style = node.state === "ready" && share > 0 ? `--used:${Math.round(share * 100)}%` : null;
  return h(`a.${spare(node)}`, { href: to("node", { name: node.name }), title, style, tabindex: -1 });
}

function pool(name, nodes) {
  const [gpus, models] = [sum(nodes, "gpus"), new Set(nodes.map((node) => node.gpu_name).filter(Boolean))];
  const what = gpus ? "gpus" : "cpus";
  const free = `${number(freeOf(nodes, what))} of ${count(sum(nodes, what), gpus ? "GPU" : "CPU")} free`;
  const about = nodes.length ? [count(nodes.length, "node"), ...[...models].slice(0, 2), free] : ["no nodes"];
  return h("div.pool", { key: name }, h("h3", name, h("small", about.join(" · "))),
    nodes.length > MOST_CARDS ? h("div.card.squares", nodes.map(square)) : h("div.nodes", nodes.map(card)));
}

const activeCount = (queue) => number(queue.active) + (queue.has_more ? "+" : "");

function figures(nodes, queue) {
  const figure = (label, value, note) => h("div.card", h("small", label), h("b", value), h("span", note));
  const used = (label, what) => figure(label, number(sum(nodes, `${what}_used`)), `of ${number(sum(nodes, what))}`);
  return h("div.figures",
    sum(nodes, "gpus") > 0 && used("GPUs in use", "gpus"),
    used("CPUs in use", "cpus"),
    figure("Nodes ready", number(nodes.filter((node) => node.state === "ready").length), `of ${number(nodes.length)}`),
    figure("Active jobs", activeCount(queue), !queue.has_more && queue.queued > 0 && `with ${number(queue.queued)} queued`));
}

// One row for the nodes that share a reason, the worst first.
function troubles(nodes) {
  const groups = new Map();
  for (const node of nodes.filter((node) => node.reason)) {
    const key = `${node.state} ${node.reason}`;
    (groups.get(key) ?? groups.set(key, []).get(key)).push(node);
  }
  const urgency = ([node]) => ["drained", "unverified", "lost", "unhealthy"].indexOf(node.drained ? "drained" : node.state);
  const rows = [...groups.values()].sort((a, b) => urgency(b) - urgency(a));
  const names = (group) => [
    spaced(group.slice(0, 4).map((node) => nodeLink(node.name))),
    group.length > 4 && h("small", ` and ${number(group.length - 4)} more`),
  ];
  return rows.length > 0 && paged("troubles", rows, 10, (page) => table(page, ([node]) => `${node.state} ${node.reason}`, [
    ["Node", "lead", names],
    ["State", "tight", ([node]) => nodeBadges(node)],
    ["Reason", "reason", ([node]) => prose(node.reason)],
  ]));
}

const byName = new Intl.Collator("en", { numeric: true }).compare;

export async function overview({ find = "" }) {
  const [{ pools, nodes }, queue] = await Promise.all([get("map"), get("queue")]);
  const isIdle = queue.active === 0;
  const jobs = isIdle ? (await get("jobs")).jobs.slice(0, RECENT_ROWS) : queue.jobs;
  const wanted = find.trim().toLowerCase();
  const matches = (node) => `${node.name} ${node.pool} ${nodeStates(node)} ${node.reason}`.toLowerCase().includes(wanted);
  const found = nodes.filter(matches).sort((a, b) => byName(a.name, b.name));
  const groups = pools.map((name) => [name, found.filter((node) => node.pool === name)]);
  const shown = groups.filter(([name, members]) => members.length || (!wanted && name !== "default"));
  const none = nodes.length ? "No node matches." : "No node has joined. `ranq token create` prints a token for `ranq agent run`.";
  const search = field("input", "find", { type: "search", placeholder: "Find nodes", "aria-label": "Find nodes by name, pool, state or reason" });
  const more = [
    queue.active > jobs.length && h("small", `${jobs.length} of ${activeCount(queue)}`),
    h("a", { key: "all", href: to("jobs", { state: isIdle ? null : "active" }) }, "Show all"),
  ];
  return {
    title: "Overview",
    body: [
      figures(nodes, queue),
      section("Pools", [legend(LEGEND), search], shown.length ? shown.map((it) => pool(...it)) : empty(none)),
      section("Node notices", null, troubles(found)),
      section(isIdle ? "Recent jobs" : "Queue", more, jobTable(jobs)),
    ],
  };
}
