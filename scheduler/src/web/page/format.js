export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (ratio) => `${Math.round(ratio * 100)}%`;
export const decimal = (value) => number(Number(value.toFixed(value < 10 ? 2 : 0)));
export const metric = (value) => String(Number.isInteger(value) ? value : Number(value.toPrecision(6)));
export const words = (word) => word.replaceAll("_", " ");
export const pairs = (values) => Object.entries(values).map((pair) => pair.join("=")).join(" ");

const TERMINAL_CODES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\)|[()][0-~]|[78=>DEMc])/g;
export const withoutCodes = (text) => text.replace(TERMINAL_CODES, "");
// As on a terminal, a progress bar shows only its last state.
export const asDrawn = (line) => withoutCodes(line).split("\r").findLast(Boolean) ?? "";

export function size(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power];
  return `${Number((bytes / 1024 ** power).toFixed(power ? 1 : 0))} ${unit}`;
}

export function duration(ms) {
  if (ms < 1000) return `${Math.max(0, Math.round(ms))} ms`;
  if (ms < 10_000) return `${(ms / 1000).toFixed(1)}s`;
  const s = Math.floor(ms / 1000);
  const parts = [[s / 86400, "d"], [(s / 3600) % 24, "h"], [(s / 60) % 60, "m"], [s % 60, "s"]];
  const first = parts.findIndex(([value]) => value >= 1);
  const shown = parts.slice(first, first + 2).filter(([value]) => value >= 1);
  return shown.map(([value, unit]) => Math.floor(value) + unit).join(" ");
}

// Until now, if there is no end yet.
export const millisBetween = (from, to) => Math.max(0, (to ? Date.parse(to) : Date.now()) - Date.parse(from));
export const elapsed = (from, to) => (from ? duration(millisBetween(from, to)) : "");

// In the reader's time zone, and without the date if it is today's.
export function time(when) {
  if (!when) return "";
  const date = new Date(when);
  const clock = date.toLocaleTimeString("en-GB");
  if (date.toDateString() === new Date().toDateString()) return clock;
  return `${date.toLocaleDateString("sv")} ${clock.slice(0, 5)}`;
}
