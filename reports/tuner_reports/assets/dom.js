// Helpers for DOM elements and number formats. Stored text is only inserted as text nodes, never as HTML.

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat(Infinity).filter((child) => child !== null && child !== undefined));
  return node;
}

// `fill` replaces an element's children. `show` shows or hides it, and returns whether it is visible.
const fill = (id, ...children) => byId(id).replaceChildren(...element("div", {}, children).childNodes);
const show = (id, shown) => !(byId(id).hidden = !shown);
const marks = (row) => row.marks.map((mark) => element("mark", {}, mark));
const code = (text) => element("code", {}, text);
// Allows line breaks after commas, since a shape has no spaces.
const breakable = (text) => text.split(/(?<=,)/).map((part) => [part, element("wbr", {})]);
const unique = (values) => [...new Set(values)];
const sum = (values) => values.reduce((a, b) => a + b, 0);
const geomean = (values) => Math.exp(sum(values.map(Math.log)) / values.length);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
// Formatters are cached, because they are slow to create.
const formats = [];
const fixed = (value, digits) =>
  (formats[digits] ??= new Intl.NumberFormat("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })).format(value);
const times = (ratio) => `${fixed(ratio, 2)}x`;
const percent = (share) => `${fixed(100 * share, 0)}%`;
const micros = (us) => fixed(us, us < 100 ? 2 : 1);
const withInterval = (time) =>
  time && [micros(time[0]), element("small", {}, ` ±${fixed((50 * (time[2] - time[1])) / time[0], 1)}%`)];

// Fills a menu and selects `chosen`, or else its first option.
function setOptions(id, options, chosen) {
  fill(id, options.map(([value, label]) => element("option", { value }, label)));
  byId(id).selectedIndex = Math.max(options.findIndex(([value]) => value === chosen), 0);
}

// Returns a code block with a Copy button.
function copyable(text) {
  const block = element("pre", {}, text);
  const button = element("button", {}, "Copy");
  button.onclick = async () => {
    getSelection().selectAllChildren(block);
    // navigator.clipboard is not available over plain HTTP.
    const copied = await (navigator.clipboard?.writeText(text) ?? Promise.reject()).then(
      () => true,
      () => document.execCommand("copy"),
    );
    button.textContent = copied ? "Copied" : "Selected";
  };
  return element("div", { className: "copy" }, block, button);
}
