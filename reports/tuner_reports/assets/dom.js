// Helpers for DOM elements, number formats and sortable tables. Stored text is only inserted as text nodes, never as HTML.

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

const scrollHint = (id, count) => (byId(id).scrollHeight > byId(id).clientHeight ? `Scroll the table for all ${plural(count, "shape")}.` : null);

function setOptions(id, options) {
  const kept = byId(id).value;
  fill(id, options.map(([value, label]) => element("option", { value }, label)));
  if (options.some(([value]) => String(value) === kept)) byId(id).value = kept;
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

// Draws a sortable table. A column has a `head`, a `cell(row)`, and a `key(row)` to sort by. Rows with no key sort last.
function table(id, columns, rows, sortedBy = null, direction = 1) {
  const keyed = rows.map((row) => [sortedBy?.key(row) ?? null, row]);
  const order = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  keyed.sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : direction * order(a, b)));
  const heads = columns.map((column) => {
    const onclick = () => table(id, columns, rows, column, column === sortedBy ? -direction : 1);
    const head = element("th", { className: column.style ?? "" }, element("button", { onclick }, column.head));
    if (column === sortedBy) head.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    return head;
  });
  const lines = keyed.map(([, row]) => {
    const cells = columns.map((column) => element("td", { className: column.style ?? "" }, column.cell(row)));
    const line = element("tr", { className: String(row.id) === byId("shape").value ? "chosen" : "" }, cells);
    line.dataset.id = row.id ?? "";
    return line;
  });
  fill(id, element("table", {}, element("thead", {}, element("tr", {}, heads)), element("tbody", {}, lines)));
}
