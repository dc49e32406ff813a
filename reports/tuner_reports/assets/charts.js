// What every chart shares.

// Okabe and Ito's colour-blind safe palette. A colour means the same everywhere.
const BEST = "#0072B2", NEAR = "#56B4E9", DEFAULT = "#E69F00", PEER = "#CC79A7", FAILED = "#D55E00";
const TRIAL = "#9AA3AB", INK = "#1C2329";
const ROOFS = [BEST, "#009E73", INK, NEAR];
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross", "star"];

// Plotly reads HTML tags and entities in its labels.
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const marked = (text, row) => [text, ...row.marks.map((mark) => `[${mark}]`)].join(" ");
const cut = (text, most) => (text.length > most ? `${text.slice(0, most - 1)}…` : text);
const hover = (text) => plain(text).replaceAll(",", "<br>");

const axis = (text, more = {}) => ({
  title: { text, standoff: 8 }, automargin: true, zeroline: false, gridcolor: "#E6E9EC", ...more,
});

// Plotly's own log ticks read as 2 and 5 between the decades.
function logAxis(text, values, more = {}) {
  const low = Math.min(...values), high = Math.max(...values), decades = Math.log10(high / low);
  if (decades < 0.8) return axis(text, { type: "log", nticks: 6, tickformat: ",.5~r", minorloglabels: "complete", ...more });
  const steps = decades > 3 ? [1] : [1, 2, 5], tickvals = [];
  for (let power = Math.floor(Math.log10(low)) - 1; power <= Math.log10(high) + 1; power++) {
    tickvals.push(...steps.map((step) => step * 10 ** power));
  }
  return axis(text, { type: "log", tickvals, tickformat: ",~r", ...more });
}

const points = (name, colour, entries, marker = {}) => ({
  name, mode: "markers", hoverinfo: "text", marker: { color: colour, size: 7, ...marker },
  x: entries.map((entry) => entry[0]), y: entries.map((entry) => entry[1]), text: entries.map((entry) => entry[2]),
  customdata: entries.map((entry) => entry[3]),
});

// With no traces the chart is hidden. `onPick` is told the fourth value of a point that is clicked.
function draw(id, title, traces, layout = {}, onPick = null) {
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
  if (onPick) byId(id).on("plotly_click", (event) => onPick(event.points[0].customdata));
}

// Each pair is a label, and a figure with 128 and with 256 registers.
function drawGrf(id, title, unit, pairs) {
  const most = Math.max(1, ...pairs.flatMap((pair) => pair.slice(1)));
  const entries = pairs.map(([label, small, large]) => [small, large, `${hover(label)}<br>128: ${small}<br>256: ${large}`]);
  const equal = { type: "line", x0: 0, y0: 0, x1: most, y1: most, line: { color: TRIAL, dash: "dot", width: 1 } };
  draw(id, `${title}: below the line, 256 is better`, [points("same tiles", BEST, entries)], {
    xaxis: axis(`128 GRF (${unit})`), yaxis: axis(`256 GRF (${unit})`), shapes: [equal],
  });
}
