// What an attempt has used, over time.

import { get } from "./api.js";
import { h } from "./dom.js";
import { decimal, percent, size, time } from "./format.js";
import { section } from "./parts.js";

const [WIDTH, HEIGHT] = [1000, 100];
const rate = (bytes) => `${size(bytes)}/s`;
// Each has a title, a reading, how to write it, and the top of its scale if that is fixed.
const PLOTS = [
  ["GPU use", "gpu_utilization_ratio", percent, 1],
  ["GPU memory", "gpu_memory_bytes", size],
  ["CPUs busy", "cpus", decimal],
  ["Memory", "memory_bytes", size],
  ["Fabric sent", "fabric_sent_bytes_per_second", rate],
  ["Fabric received", "fabric_received_bytes_per_second", rate],
];

// Runs of points with no step missing between them.
function unbroken(points, step) {
  const runs = [];
  points.forEach((point, at) => (at && point.at - points[at - 1].at < 1.5 * step ? runs.at(-1).push(point) : runs.push([point])));
  return runs;
}

function plot({ series, step_ms: step }, [title, reading, write, fixedTop]) {
  const all = series.map((point) => ({ at: Date.parse(point.started_at), value: point.readings?.[reading] ?? null }));
  const points = all.filter((point) => point.value !== null);
  if (points.length === 0) return null;
  const values = points.map((point) => point.value);
  const top = fixedTop ?? 2 ** Math.ceil(Math.log2(Math.max(...values, 1)));
  const [start, end] = [all[0].at, all.at(-1).at + step];
  const x = (at) => (((at - start) / (end - start)) * WIDTH).toFixed(1);
  const y = (value) => (HEIGHT * (1 - value / top)).toFixed(1);
  const curve = (run) => {
    const [first, last] = [run[0], run.at(-1)];
    const through = [[first.at, first.value], ...run.map((it) => [it.at + step / 2, it.value]), [last.at + step, last.value]];
    const line = `M${through.map(([at, value]) => `${x(at)},${y(value)}`).join("L")}`;
    return [h("path.area", { d: `${line}V${HEIGHT}H${x(first.at)}Z` }), h("path.line", { d: line })];
  };
  const tip = ({ at, value }) =>
    h("rect", { x: x(at), width: x(start + step), height: HEIGHT }, h("title", `${write(value)} at ${time(at)}`));
  return h("figure.card.plot",
    h("figcaption", h("small", title), h("b", write(values.at(-1)))),
    h("small.scale", write(top)),
    h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": `${title}, at most ${write(Math.max(...values))}` },
      h("g", unbroken(points, step).map(curve)), h("g", points.map(tip))),
    h("div.axis", h("small", time(start)), h("small", time(end))));
}

function summary(used) {
  const parts = [
    ["mean GPU use", used?.mean_gpu_utilization_ratio, percent],
    ["idle GPUs", used?.idle_gpu_count || null, decimal],
    ["peak memory on a node", used?.peak_memory_bytes, size],
  ];
  const known = parts.filter(([, value]) => (value ?? null) !== null);
  return known.map(([label, value, write]) => h("small", `${label} `, h("b", write(value))));
}

export async function useSection(address) {
  const use = await get("use", address);
  const plots = PLOTS.map((it) => plot(use, it)).filter(Boolean);
  return section("Use of all its nodes", summary(use.summary), plots.length > 0 && h("div.plots", plots));
}
