// The view (menus, open shape and each table's sort) is kept in the URL's fragment, and the page is drawn from there.
// It holds names and never positions, so a link still works when the report has gained results.

const currentView = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

// A fragment may hold "=" and "," as they are, which keeps a shape readable.
const fragmentOf = (view) =>
  `#${new URLSearchParams(Object.entries(view).filter(([, value]) => value))}`.replaceAll("%3D", "=").replaceAll("%2C", ",");

// Adds an entry to the history, with these parts of the view changed. An empty part is removed.
function navigate(changes) {
  const fragment = fragmentOf({ ...currentView(), ...changes });
  if (fragment !== (location.hash || "#")) history.pushState({ visited: true }, "", fragment);
  drawView();
}

// Returns a link to a study. A plain click keeps the rest of the view, and a copied link holds only the study.
function studyLink(row, ...children) {
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    openShape(row.id);
  };
  return element("a", { href: fragmentOf({ kernel: row.kernel, ...row.link }), onclick }, children);
}

// Returns the study that a view names. If its setup is gone or has become current, that is the shape's current study.
function studyOf(view, rows) {
  const alike = rows.filter((row) => row.link.shape === view.shape && (!view.on || row.link.on === view.on));
  return alike.find((row) => row.link.setup === (view.setup ?? "")) ?? alike.find((row) => !row.link.setup) ?? alike[0];
}
