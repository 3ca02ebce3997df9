import { get } from "./api.js";
import { h } from "./dom.js";
import { time } from "./format.js";
import { empty, nodeLink, paged, prose, section, table } from "./parts.js";
import { to } from "./route.js";

const subject = ({ job, task, node }) => {
  if (job !== null) return h("a", { href: to("job", { job, task }) }, `job ${job}`);
  return node === null ? "cluster" : nodeLink(node);
};

const eventTable = (events, length) =>
  paged("events", events.reverse(), length, (page) => table(page, (event) => event.id, [
    ["Time", "tight.quiet", (event) => time(event.happened_at)],
    ["Of", "tight", subject],
    ["What happened", "reason", (event) => [h(`span.dot.${event.kind.split("_").pop()}`), prose(event.text)]],
  ]));

// A section for the page of a job or a node.
export async function recentEvents(of) {
  const { events } = await get("events", of);
  return section("Events", null, events.length > 0 && eventTable(events, 10));
}

export async function eventsView() {
  const { events, has_more } = await get("events");
  const more = has_more && h("small", prose("`ranq events` has the older ones"));
  return { title: "Events", body: section("Events", more, events.length ? eventTable(events, 50) : empty("Nothing has happened yet.")) };
}
