// Sortable tables. A table's sort is a part of the view, such as `sort-summary=-speedup`.

const tables = new Map();
const sortName = (column) => column.head.toLowerCase().replace(/\(.*\)/, "").match(/[a-z]+/g).join("-");
const numberColumn = (head, key, cell) => ({ head, key, cell, style: "number" });
const scrollHint = (id, count) => (byId(id).scrollHeight > byId(id).clientHeight ? `Scroll the table for all ${plural(count, "row")}.` : null);

// Draws a table. A column has a `head`, a `cell(row)`, and a `key(row)` to sort by. Rows with no key sort last.
// A row's `id` is that of its study, if it has one.
function table(id, columns, rows, defaultSort = "") {
  tables.set(id, { columns: columns.filter(Boolean), rows, defaultSort });
  sortTable(id);
}

// Redraws a table if its sort has changed.
function sortTable(id) {
  const state = tables.get(id), { columns, rows } = state, sort = currentView()[`sort-${id}`] ?? state.defaultSort;
  if (sort === state.sort) return;
  state.sort = sort;
  const direction = sort.startsWith("-") ? -1 : 1, sortedBy = columns.find((column) => sortName(column) === sort.replace(/^-/, ""));
  const keyed = rows.map((row) => [sortedBy?.key(row) ?? null, row]);
  const order = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b);
  keyed.sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : direction * order(a, b)));
  const heads = columns.map((column) => {
    const onclick = () => navigate({ [`sort-${id}`]: (column === sortedBy && direction > 0 ? "-" : "") + sortName(column) });
    const head = element("th", { className: column.style ?? "" }, element("button", { onclick }, column.head));
    if (column === sortedBy) head.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    return head;
  });
  const lines = keyed.map(([, row]) => {
    const line = element("tr", {}, columns.map((column) => element("td", { className: column.style ?? "" }, column.cell(row))));
    line.dataset.id = row.id ?? "none";
    return line;
  });
  const focused = [...byId(id).querySelectorAll("th button")].indexOf(document.activeElement);
  fill(id, element("table", {}, element("thead", {}, element("tr", {}, heads)), element("tbody", {}, lines)));
  heads[focused]?.firstChild.focus({ preventScroll: true });
}
