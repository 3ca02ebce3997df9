// The pieces that the views share.

import { h } from "./dom.js";
import { number, withoutCodes, words } from "./format.js";
import { current, here, pageStart, pageStarts, to } from "./route.js";

export const badge = (state) => h(`span.badge.${state}`, words(state));
// A node that reads `drained` would otherwise be ready.
export const nodeStates = ({ state, drained }) => (drained ? [state === "drained" ? "ready" : state, "drained"] : [state]);
export const nodeBadges = (node) => h("span.badges", spaced(nodeStates(node).map(badge)));
export const nodeLink = (name) => h("a", { key: name, href: to("node", { name }) }, name);
export const empty = (text) => h("p.empty", prose(text));
export const spaced = (items) => items.map((item, at) => [at > 0 && " ", item]);

// ranq's messages put commands between backquotes.
export function prose(message) {
  const text = withoutCodes(message);
  const parts = text.split("`");
  return parts.length % 2 ? parts.map((part, at) => (at % 2 ? h("code", part) : part)) : text;
}

// It is there even with no body, so that the sections after it keep their places.
export const section = (title, aside, ...body) =>
  body.some(Boolean)
    ? h("section", h("div.heading", h("h2", title), h("div.aside", aside)), body)
    : h("section", { hidden: true });

// Each column is its heading, a class, and what to show of a row. `keyOf` tells the rows apart.
export function table(rows, keyOf, columns) {
  const cell = (tag, kind, content) => h(kind ? `${tag}.${kind}` : tag, content);
  return h("div.card.rows", h("table",
    h("thead", h("tr", columns.map(([heading, kind]) => cell("th", kind, heading)))),
    h("tbody", rows.map((row) => h("tr", { key: keyOf(row) }, columns.map(([, kind, show]) => cell("td", kind, show(row))))))));
}

export function facts(pairs) {
  const known = pairs.filter(([, value]) => value === 0 || (value && value.length !== 0));
  return h("dl.card.facts", known.map(([label, value]) => h("div", h("dt", label), h("dd", value))));
}

export const warnings = (texts) => h("div", texts.map((text) => h("p.callout.warning", prose(text))));

// Each choice is a label, whether it is chosen, and the parameters that choose it.
export const tabs = (choices) =>
  h("nav.tabs", choices.map(([label, isChosen, changes]) =>
    h("a", { href: here(changes), "aria-current": isChosen }, label)));

// A field stands for the parameter of its name. Its value is read last, since keys are pressed while a view loads.
export const field = (tag, name, attributes, ...children) =>
  h(tag, { ...attributes, key: name, name, get value() { return current().params[name] ?? ""; } }, children);

// `param` is the list's paging parameter, and `next` is where the page after starts.
export function pager(param, next, note) {
  const starts = pageStarts(param);
  const link = (label, trail) => h("a.button", { key: label, href: here({ [param]: trail.join(".") }) }, label);
  return (starts.length > 0 || Boolean(next)) && h("nav.pager", { key: "pager" }, h("span", note),
    starts.length > 1 && link("First page", []),
    starts.length > 0 && link("Previous page", starts.slice(0, -1)),
    next ? link("Next page", [...starts, next]) : null);
}

export const stretch = (from, length, total) => `${number(from + 1)}–${number(from + length)} of ${number(total)}`;

// For a list that is all here.
export function paged(param, items, length, show) {
  const asked = Number(pageStart(param));
  const from = asked > 0 && asked < items.length ? asked : 0;
  const page = items.slice(from, from + length);
  const next = from + length < items.length && from + length;
  return [show(page), pager(param, next, stretch(from, page.length, items.length))];
}

// Each part is a class, a weight and a tooltip.
export const bar = (parts) =>
  h("div.bar", parts.filter(([, weight]) => weight > 0).map(([kind, weight, title]) =>
    h(`i.${kind}`, { style: `flex-grow:${weight}`, title })));

export const legend = (entries) =>
  h("div.legend", entries.map(([kind, ...label]) => h("span", h(`i.${kind}`), label)));
