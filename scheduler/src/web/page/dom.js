// Describes elements, and changes the document to match. Only what differs is touched, so an
// update keeps the selection, the focus and the scroll. Text is never parsed as markup.

const SVG = "http://www.w3.org/2000/svg";
// These would hide text or turn it round.
const UNPRINTABLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

export const printable = (text) =>
  String(text).replace(UNPRINTABLE, (c) => `\\u{${c.charCodeAt(0).toString(16)}}`);

const isShown = (it) => it !== null && it !== undefined && it !== false && it !== "";
const flatten = (children) => [children].flat(Infinity).filter(isShown);

// `name` is a tag with any classes, as in "a.quiet". A child may be a real element, which is left alone.
// An element with a `key` stays the same element wherever it moves among its siblings.
export function h(name, ...rest) {
  const [tag, ...classes] = name.split(".");
  const hasAttributes = rest[0]?.constructor === Object && !rest[0].tag;
  const attributes = hasAttributes ? rest.shift() : {};
  if (classes.length) attributes.class = classes.join(" ");
  return { tag, attributes, children: flatten(rest) };
}

const described = new WeakMap();

function setAttributes(element, wanted) {
  const had = described.get(element) ?? {};
  described.set(element, wanted);
  for (const name of Object.keys({ ...had, ...wanted })) {
    const value = wanted[name];
    if (value === had[name] || name === "key" || name === "value") continue;
    // The Content-Security-Policy allows styles only by this way.
    if (name === "style") element.style.cssText = value ?? "";
    else if (isShown(value)) element.setAttribute(name, value);
    else element.removeAttribute(name);
  }
}

function update(node, wanted, parent) {
  if (wanted instanceof Node) return wanted;
  if (!wanted.tag) {
    const text = printable(wanted);
    if (!(node instanceof Text)) return new Text(text);
    if (node.data !== text) node.data = text;
    return node;
  }
  if (node?.localName !== wanted.tag || !described.has(node)) {
    const namespace = wanted.tag === "svg" ? SVG : parent.namespaceURI;
    node = document.createElementNS(namespace, wanted.tag);
  }
  setAttributes(node, wanted.attributes);
  renderChildren(node, wanted.children);
  // A `select` takes a value only once it has its options.
  const { value } = wanted.attributes;
  if (wanted.tag === "option") node.value = value;
  else if (value !== undefined && node.value !== value) node.value = value;
  return node;
}

function renderChildren(parent, children) {
  const [byKey, unkeyed] = [new Map(), []];
  for (const node of parent.childNodes) {
    const key = described.get(node)?.key;
    if (key === undefined) unkeyed.push(node);
    else byKey.set(key, node);
  }
  let place = 0;
  const nodes = flatten(children).map((wanted) => {
    const key = wanted.attributes?.key;
    const there = key === undefined ? unkeyed[place++] : byKey.get(key);
    byKey.delete(key);
    return update(there, wanted, parent);
  });
  // Once the rest are gone, those that stay seldom have to move.
  const kept = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

export function render(parent, children) {
  const focused = document.activeElement;
  renderChildren(parent, children);
  // An element loses the focus when it moves.
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
}
