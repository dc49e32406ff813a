// Colours, axes and drawing helpers that all charts share.

// Okabe and Ito's colour-blind safe palette. Each colour has one meaning across the page.
const BEST = "#0072B2", NEAR = "#56B4E9", DEFAULT = "#E69F00", BASELINE = "#CC79A7", FAILED = "#D55E00";
const TRIAL = "#9AA3AB", INK = "#1C2329";
const ROOFS = [BEST, "#009E73", INK, NEAR];
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross", "star", "triangle-down", "x", "pentagon", "hourglass"];

// Plotly interprets HTML in labels, so stored text must be escaped.
const escapeHtml = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const withMarks = (text, row) => [text, ...row.marks.map((mark) => `[${mark}]`)].join(" ");
const truncate = (text, max) => (text.length > max ? `${text.slice(0, max - 1)}…` : text);
const hover = (text) => escapeHtml(text).replaceAll(",", "<br>");

const axis = (text, more = {}) => ({
  title: { text, standoff: 8 }, automargin: true, zeroline: false, gridcolor: "#E6E9EC", ...more,
});

// Returns a log axis with full tick labels. Plotly's own would label 20 and 50 as 2 and 5.
function logAxis(text, values, more = {}) {
  const low = Math.min(...values), high = Math.max(...values), decades = Math.log10(high / low);
  if (decades < 0.8) return axis(text, { type: "log", nticks: 6, tickformat: ",.5~r", minorloglabels: "complete", ...more });
  const steps = decades > 3 ? [1] : [1, 2, 5], tickvals = [];
  for (let power = Math.floor(Math.log10(low)) - 1; power <= Math.log10(high) + 1; power++) {
    tickvals.push(...steps.map((step) => step * 10 ** power));
  }
  return axis(text, { type: "log", tickvals, tickformat: ",~r", ...more });
}

// Returns a scatter trace. Each entry is [x, y, hover text, click value].
const points = (name, colour, entries, marker = {}) => ({
  name, mode: "markers", hoverinfo: "text", marker: { color: colour, size: 7, ...marker },
  x: entries.map((entry) => entry[0]), y: entries.map((entry) => entry[1]), text: entries.map((entry) => entry[2]),
  customdata: entries.map((entry) => entry[3]),
});

// Draws a chart, or hides it if it has no data. `onClick` gets the click value of a clicked point.
function draw(id, title, traces, layout = {}, onClick = null) {
  Plotly.purge(byId(id));
  const drawn = traces.filter((trace) => trace.x.length);
  if (!show(id, drawn.length)) return;
  const base = {
    title: { text: title, x: 0, xref: "container", y: 1, yanchor: "top", pad: { t: 14 }, font: { size: 14, color: INK } },
    height: 320, margin: { l: 10, r: 14, t: 62, b: 10 }, hovermode: "closest", showlegend: drawn.length > 1,
    font: { family: "system-ui, sans-serif", size: 12, color: "#3D4852" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  };
  const settings = { ...base, ...layout };
  byId(id).style.height = `${settings.height}px`;
  Plotly.newPlot(byId(id), drawn, settings, { displayModeBar: false, responsive: true });
  if (onClick) byId(id).on("plotly_click", (event) => onClick(event.points[0].customdata));
}

// Plots Intel's two GRF modes against each other. Each pair is [label, figure with 128, figure with 256].
function drawGrf(id, title, unit, pairs) {
  const max = Math.max(1, ...pairs.flatMap((pair) => pair.slice(1)));
  const entries = pairs.map(([label, small, large]) => [small, large, `${hover(label)}<br>128: ${small}<br>256: ${large}`]);
  const equal = { type: "line", x0: 0, y0: 0, x1: max, y1: max, line: { color: TRIAL, dash: "dot", width: 1 } };
  draw(id, `${title}: below the line, 256 is better`, [points("same tiles", BEST, entries)], {
    xaxis: axis(`128 GRF (${unit})`), yaxis: axis(`256 GRF (${unit})`), shapes: [equal],
  });
}
