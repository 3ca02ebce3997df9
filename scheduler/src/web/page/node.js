import { get } from "./api.js";
import { h } from "./dom.js";
import { recentEvents } from "./events.js";
import { pairs } from "./format.js";
import { cells } from "./map.js";
import { facts, nodeBadges, prose, section, spaced, warnings } from "./parts.js";
import { to } from "./route.js";

export async function nodeView({ name }) {
  const [{ node, tile, facts: hardware }, events] = await Promise.all([get("node", { name }), recentEvents({ node: name })]);
  const faults = [
    ...node.findings.map((finding) => `${finding.check}: ${finding.detail}`),
    ...node.storage_faults.map((fault) => fault.detail),
  ];
  return {
    title: node.name,
    body: [
      h("div.title", h("h1", node.name), nodeBadges(node)),
      h("div", (node.reason || node.drained) && h("p.lede", prose(tile.reason))),
      warnings([...faults, ...node.warnings]),
      facts([
        ["Pool", node.pool],
        ["GPUs in use", tile.gpus > 0 && [`${tile.gpus_used} of ${tile.gpus}`, cells(tile)]],
        ["CPUs in use", `${tile.cpus_used} of ${tile.cpus}`],
        ["Jobs", spaced(node.jobs.map((job) => h("a", { key: job, href: to("job", { job }) }, job)))],
        ["Labels", pairs(node.labels)],
        ["Address", node.address],
        ["Agent", node.agent_version],
      ]),
      section("Hardware", null, h("dl.card.lines", hardware.map(([label, text]) => [h("dt", label), h("dd", text)]))),
      events,
    ],
  };
}
