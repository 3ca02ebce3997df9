// All that the reader has chosen is in the address, as `#/VIEW?NAME=VALUE`, so Back and reloading work.

export function query(params) {
  const given = Object.entries(params).filter(([, value]) => (value ?? "") !== "");
  const pairs = given.map(([name, value]) => `${name}=${encodeURIComponent(value)}`);
  return pairs.length ? `?${pairs.join("&")}` : "";
}

export function current() {
  const [view, text] = location.hash.slice(2).split("?");
  return { view, params: Object.fromEntries(new URLSearchParams(text)) };
}

export const to = (view, params = {}) => `#/${view}${query(params)}`;

// This view, with some of its parameters changed.
export function here(changes) {
  const { view, params } = current();
  return to(view, { ...params, ...changes });
}

// A paging parameter lists where each page so far has started, as in "50.100", so that there is a way back.
export const pageStarts = (param) => current().params[param]?.split(".") ?? [];
export const pageStart = (param) => pageStarts(param).at(-1);

export const refresh = () => dispatchEvent(new Event("refresh"));
