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
    if (value === had[name]) continue;
    // The Content-Security-Policy allows styles only by this way.
    if (name === "style") element.style.cssText = value ?? "";
    else if (name === "value") element.value = value ?? "";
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
  render(node, wanted.children);
  return node;
}

export function render(parent, children) {
  let there = parent.firstChild;
  for (const wanted of flatten(children)) {
    const next = there?.nextSibling ?? null;
    const node = update(there, wanted, parent);
    if (!there) parent.append(node);
    else if (node !== there) there.replaceWith(node);
    there = next === node ? node.nextSibling : next;
  }
  while (there) {
    const next = there.nextSibling;
    there.remove();
    there = next;
  }
}
