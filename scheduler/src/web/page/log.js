// The end of an attempt's logs, as they grow.

import { Failure, open } from "./api.js";
import { h, render } from "./dom.js";
import { count, size } from "./format.js";
import { Lines } from "./lines.js";
import { field, prose, section, tabs } from "./parts.js";
import { query, refresh } from "./route.js";

// Of more ranks than this, one is shown at a time.
const MOST_RANKS = 64;
const MOST_DOWNLOADS = 6;
const RETRY_MS = 2000;

const create = (tag, properties) => Object.assign(document.createElement(tag), properties);

class Log {
  element = create("div", { className: "card log", tabIndex: 0 });
  footnote = create("span", { className: "left-out" });
  lines = new Lines();
  isComplete = false;
  refusal = null;
  reading = null;

  constructor(params, isLabelled) {
    Object.assign(this, { params, isLabelled });
  }

  async follow() {
    if (this.reading || this.isComplete || document.hidden) return;
    const reading = (this.reading = new AbortController());
    try {
      const response = await open("log", this.params, reading.signal);
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let rest = "", read; !(read = await reader.read()).done; ) {
        const chunks = (rest + read.value).split("\n");
        rest = chunks.pop();
        chunks.forEach((chunk) => this.take(JSON.parse(chunk)));
        this.drawSoon();
      }
      this.isComplete = true;
    } catch (failure) {
      if (failure.mayPass === false) this.refusal = failure.message;
      this.isComplete = failure.mayPass === false;
      if (!reading.signal.aborted) await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
    this.reading = null;
    this.drawSoon();
  }

  take({ stream, offset, data, refusal }) {
    if (refusal) throw new Failure(404, refusal);
    const { streams } = this.lines;
    if (!streams.has(stream) && streams.size <= MOST_DOWNLOADS) refresh();
    this.lines.add(stream, offset, Uint8Array.from(atob(data), (c) => c.charCodeAt(0)));
  }

  drawSoon() {
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  rows({ id, name, text, gap, lacksStart, cutCharacters }) {
    const [, source, index, channel] = name.match(/(\w+)-(\d+)\.(\w+)/);
    const label = source === "rank" ? this.isLabelled && index : `${source} ${index}`;
    return [
      gap > 0 && h("div.note", { key: `before ${id}` }, label && h("b", label), `${size(gap)} of ${channel} not shown`),
      h(`div.${channel}`, { key: id }, label && h("b", label), lacksStart && h("span.note", "…"), text,
        cutCharacters > 0 && h("span.note", `… ${count(cutCharacters, "more character")}`)),
    ];
  }

  draw() {
    this.frame = null;
    const { element } = this;
    const isAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 24;
    const lines = this.lines.kept();
    render(element, [lines.map((line) => this.rows(line)), this.refusal && h("div.note", prose(this.refusal))]);
    const leftOut = lines.reduce((total, line) => total + line.gap, 0);
    render(this.footnote, leftOut > 0 && `This is the end of each stream; ${size(leftOut)} is not shown.`);
    element.dataset.empty = this.isComplete ? "Nothing was printed." : "Nothing has been printed yet.";
    if (isAtEnd) element.scrollTop = element.scrollHeight;
  }
}

let shown;

// A browser allows all its tabs six connections to us.
export function closeHiddenLog() {
  if (document.hidden || !shown?.element.isConnected) shown?.reading?.abort();
}

export function logSection(address, attempt, { rank, prep }) {
  const ranks = attempt.ranks.length;
  const hasRun = attempt.ranks.some((it) => !["waiting", "not_started"].includes(it.state));
  const params = { ...address, ...(prep ? { prep } : { rank: rank ?? (ranks > MOST_RANKS && hasRun ? 0 : null) }) };
  const log = shown && query(shown.params) === query(params) ? shown : new Log(params, ranks > 1 && params.rank === null);
  const names = [...log.lines.streams.keys()].sort();
  const download = (stream) => h("a", { href: `download/log${query({ ...address, stream })}` }, stream);
  const choices = [
    ranks > 1 && field("input.rank", "rank", { type: "number", min: 0, max: ranks - 1, disabled: !!prep,
      placeholder: ranks > MOST_RANKS ? "Rank 0" : "All ranks", "aria-label": "Only this rank" }),
    attempt.phases.some((it) => it.phase === "prep") && tabs([["All", !prep, { prep: null }], ["Prep", !!prep, { prep: 1 }]]),
  ];
  const downloads = names.length > MOST_DOWNLOADS ? "Choose a rank to download its log." : names.length > 0 && ["Download", names.map(download)];
  return {
    section: section("Log", choices, log.element, h("p.downloads", log.footnote, downloads)),
    onShown() {
      if (shown !== log) shown?.reading?.abort();
      shown = log;
      log.drawSoon();
      log.follow();
    },
  };
}
