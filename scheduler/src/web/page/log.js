// The end of an attempt's logs, as they grow.

import { open } from "./api.js";
import { h, render } from "./dom.js";
import { size } from "./format.js";
import { section, tabs } from "./parts.js";
import { query, refresh } from "./route.js";

const MOST_LINES = 2000;
const LONGEST_LINE = 4000;
// Of more ranks than this, one is shown at a time.
const MOST_RANKS = 64;
const MOST_DOWNLOADS = 6;
const RETRY_MS = 2000;
const TERMINAL_CODES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))/g;

// As on a terminal, a progress bar shows only its last state.
const lastDrawn = (text) => text.slice(text.replace(/\r+$/, "").lastIndexOf("\r") + 1).slice(-LONGEST_LINE);

class Log {
  element = Object.assign(document.createElement("div"), { className: "card log", tabIndex: 0 });
  // By name: how far it has been read, and the line that it has yet to end.
  streams = new Map();
  lines = [];
  isComplete = false;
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
      if (failure.mayPass === false) this.addLine({ note: failure.message });
      this.isComplete = failure.mayPass === false;
      if (!reading.signal.aborted) await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
    this.reading = null;
    this.drawSoon();
  }

  take({ stream: name, offset, data }) {
    if (!this.streams.has(name)) {
      this.streams.set(name, { end: 0, decoder: new TextDecoder() });
      if (this.streams.size <= MOST_DOWNLOADS + 1) refresh();
    }
    const stream = this.streams.get(name);
    // After a break, the scheduler sends the end again.
    const bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0)).subarray(Math.max(0, stream.end - offset));
    if (offset > stream.end) {
      this.addLine({ name, note: `${size(offset - stream.end)} not shown` });
      stream.line = null;
    }
    stream.end = Math.max(offset, stream.end) + bytes.length;
    stream.decoder.decode(bytes, { stream: true }).split("\n").forEach((text, at, all) => {
      const isEnded = at < all.length - 1;
      if (!text && !isEnded) return;
      const line = stream.line ?? this.addLine({ name, text: "" });
      Object.assign(line, { text: lastDrawn(line.text + text), isDrawn: false });
      stream.line = isEnded ? null : line;
    });
  }

  addLine(line) {
    this.lines.push(line);
    if (this.lines.length > 2 * MOST_LINES) this.dropOldLines();
    return line;
  }

  dropOldLines() {
    for (const line of this.lines.splice(0, this.lines.length - MOST_LINES)) {
      line.element?.remove();
      const stream = this.streams.get(line.name);
      if (stream?.line === line) stream.line = null;
    }
  }

  drawSoon() {
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.frame = null;
    const { element } = this;
    const isAtEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 24;
    this.dropOldLines();
    for (const line of this.lines.filter((line) => !line.isDrawn)) {
      const [, source, index, channel] = line.name?.match(/(\w+)-(\d+)\.(\w+)/) ?? [];
      const label = source === "rank" ? this.isLabelled && index : source && `${source} ${index}`;
      line.element ??= element.appendChild(document.createElement("div"));
      line.element.className = line.note ? "note" : channel;
      render(line.element, [label && h("b", label), line.note ?? line.text.replace(TERMINAL_CODES, "").replaceAll("\r", "")]);
      line.isDrawn = true;
    }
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
  const names = [...log.streams.keys()].sort();
  const download = (stream) => h("a", { href: `download/log${query({ ...address, stream })}` }, stream);
  const choices = [
    ranks > 1 && h("input.rank", { type: "number", name: "rank", value: rank, min: 0, max: ranks - 1, disabled: !!prep,
      placeholder: ranks > MOST_RANKS ? "Rank 0" : "All ranks", "aria-label": "Only this rank" }),
    attempt.phases.some((it) => it.phase === "prep") && tabs([["All", !prep, { prep: null }], ["Prep", !!prep, { prep: 1 }]]),
  ];
  const downloads = names.length > MOST_DOWNLOADS ? "Choose a rank to download its log." : names.length > 0 && ["Download", names.map(download)];
  return {
    section: section("Log", choices, log.element, h("p.downloads", downloads)),
    onShown() {
      if (shown !== log) shown?.reading?.abort();
      shown = log;
      log.drawSoon();
      log.follow();
    },
  };
}
