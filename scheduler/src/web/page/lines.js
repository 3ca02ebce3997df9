// The lines of a log that the page keeps: the end of each stream, and how much is left out before it.

import { withoutCodes } from "./format.js";

const MOST_LINES = 2000;
const LONGEST_LINE = 4000;
const NEWLINE = 10;

// As on a terminal, a progress bar shows only its last state. A long line keeps its start.
function append(line, text) {
  text.split("\r").forEach((part, at) => {
    line.isAfterReturn ||= at > 0;
    if (!part) return;
    if (line.isAfterReturn) Object.assign(line, { text: "", cutCharacters: 0, lacksStart: false, isAfterReturn: false });
    const whole = withoutCodes(line.text + part);
    line.text = whole.slice(0, LONGEST_LINE);
    line.cutCharacters += whole.length - line.text.length;
  });
}

// The most lines that a stream may keep. Short streams keep all, and the long ones share the rest.
function fairShare(lengths) {
  let room = MOST_LINES;
  for (const [at, length] of lengths.sort((a, b) => a - b).entries()) {
    const share = Math.floor(room / (lengths.length - at));
    if (length > share) return Math.max(share, 1);
    room -= length;
  }
  return Infinity;
}

export class Lines {
  // By name: how far it has been read, its lines, and the one that it has yet to end.
  streams = new Map();
  made = 0;

  add(name, offset, data) {
    if (!this.streams.has(name)) this.streams.set(name, { end: 0, lines: [], decoder: new TextDecoder() });
    const stream = this.streams.get(name);
    let gap = Math.max(0, offset - stream.end);
    if (gap > 0) Object.assign(stream, { end: offset, unfinished: null, decoder: new TextDecoder() });
    // After a break, the scheduler sends the end again.
    for (let rest = data.subarray(stream.end - offset); rest.length > 0; gap = 0) {
      const length = rest.indexOf(NEWLINE) + 1 || rest.length;
      const isEnded = rest[length - 1] === NEWLINE;
      const line = stream.unfinished ?? { id: this.made++, name, start: stream.end, text: "", cutCharacters: 0, lacksStart: gap > 0 };
      if (!stream.unfinished) stream.lines.push(line);
      append(line, stream.decoder.decode(rest.subarray(0, length - isEnded), { stream: !isEnded }));
      line.end = stream.end += length;
      stream.unfinished = isEnded ? null : line;
      rest = rest.subarray(length);
    }
    stream.lines.splice(0, stream.lines.length - MOST_LINES);
  }

  // In the order that they came, which is by time. Each has `gap`, the bytes of its stream that are left out just before it.
  kept() {
    const streams = [...this.streams.values()];
    const share = fairShare(streams.map(({ lines }) => lines.length));
    for (const { lines } of streams) {
      lines.splice(0, lines.length - share);
      lines.forEach((line, at) => (line.gap = line.start - (lines[at - 1]?.end ?? 0)));
    }
    return streams.flatMap(({ lines }) => lines).sort((a, b) => a.id - b.id);
  }
}
