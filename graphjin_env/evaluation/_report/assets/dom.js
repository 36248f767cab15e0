// Building elements, writing figures, and reading the address. A string only ever becomes a text node.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value == null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

// For example, h("p.hint", "text") or h("a", { href }, icon, "text"). Children that are null or false are left out.
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  return fill(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, children);
}

const each = (selector, contents) => contents.map((content) => h(selector, content));

const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const section = (title, hint, ...content) => h("section", h("h2", title), hint && h("p.hint", hint), content);

// Its content is built when it is first opened.
function folded(title, build) {
  const details = h("details", h("summary", title));
  details.addEventListener("toggle", () => fill(details, {}, [build()]), { once: true });
  return details;
}

function table(head, rows) {
  const row = ([first, ...cells]) => h("tr", h("th", { scope: "row" }, first), each("td", cells));
  const titles = head.map((title) => h("th", { scope: "col" }, title));
  return h("div.scroll", h("table", h("thead", h("tr", titles)), h("tbody", rows.map(row))));
}

// Long lists start short, with a button for the rest.
function firstFew(items, few, build) {
  const showAll = () => {
    const rest = items.slice(few).map(build);
    for (const element of rest) more.before(element);
    (rest[0].querySelector("a") ?? rest[0]).focus();
    more.remove();
  };
  const more = h("button.more", { onclick: showAll }, `Show ${whole(items.length - few)} more`);
  return [items.slice(0, few).map(build), items.length > few && more];
}

const known = (format) => (value) => (value == null ? "unknown" : format(value));
const whole = known((value) => Math.round(value).toLocaleString("en"));
const percent = known((rate) => `${(100 * rate).toFixed(1)}%`);
const span = known((interval) => interval.map(percent).join(" to "));
const decimal = (digits) => known((value) => value.toFixed(digits));
const points = (gap) => `${gap < 0 ? "−" : "+"}${Math.abs(100 * gap).toFixed(1)}`;
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const distinct = (values) => [...new Set(values)];
const leastBy = (items, measure) => items.reduce((best, one) => (measure(one) < measure(best) ? one : best));
const sentence = (text) => text.replace(/^[a-z](?=[a-z]*[ ,:])/, (first) => first.toUpperCase()).replace(/\.?$/, ".");
const joined = (texts, separator = " · ") => texts.filter(Boolean).join(separator);

// A name such as post_state_oracle_failed may wrap after an underscore.
const breakable = (name) => name.split(/(?<=_)/).map((word) => [word, h("wbr")]);

const asText = (value) => (value == null ? "unset" : typeof value === "string" ? value : JSON.stringify(value));

// Such as "temperature 0 → 1, max_tokens 512 → 16".
function changesText(changes) {
  const text = ([name, pair]) => `${name} ${pair.map((value) => asText(value).slice(0, 60)).join(" → ")}`;
  return Object.entries(changes).map(text).join(", ");
}

// Messages mark names and flags with backticks.
const prose = (text) => text.split(/`([^`]*)`/).map((piece, index) => (index % 2 ? h("code", piece) : piece));
const caution = (text) => h("p.caution", prose(sentence(text)));

// The address is the page's only state. It holds names and ids, never positions, so it outlives a rebuild.
const here = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
let chosenPair = {}; // Every link carries it, so that it stays chosen.
function address(state) {
  const entries = Object.entries({ ...chosenPair, ...state }).filter(([, value]) => value || value === 0);
  return `#${new URLSearchParams(entries)}`;
}
const link = (state, ...children) => h("a", { href: address(state) }, ...children);
const goTo = (state) => (location.hash === address(state) ? draw() : (location.hash = address(state)));

// With nowhere to go it stays a link, so that the keyboard keeps its place at the end of a list.
const stepLink = (id, label, state) =>
  h("a.button", { id, href: address(state ?? here()), "aria-disabled": !state && "true" }, label);

// A drop-down list. `options` are pairs of a value and its label.
function choice(label, name, options, chosen, onchange) {
  const listed = !chosen || options.some(([value]) => value === chosen) ? options : [...options, [chosen, chosen]];
  const items = listed.map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  const select = h("select", { id: name, onchange: () => onchange(select.value) }, items);
  return h("div.field", h("label", { for: name }, label), select);
}
