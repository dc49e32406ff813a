// The sections for the selected shape (convergence, knobs and failures) and for the selected screening.

const NEAR_BEST = 1.1, FAR_FROM_BEST = 1.5;

function showStudy(row) {
  if (!show("study", row)) return;
  const { details } = row;
  const trials = details.us.map((us, index) => ({
    us, index, seconds: details.seconds[index], spills: details.spills[index],
    text: `${hover(details.knobs.map((knob) => `${knob.name}=${knob.values[knob.at[index]]}`).join(","))}<br><b>${us ? `${micros(us)} µs` : "failed"}</b>`,
  }));
  const timed = trials.filter((trial) => trial.us);
  fill("title", `${nameOf(row)} on ${row.device}`, marks(row));
  fill("versions", `${row.versions}. `, studyLink(row, "Link to this shape"));
  fill("verdict", verdictOf(row));
  fill("rates", hasRates(row) ? `${ratesOf(row)}.` : null);
  fill("pinned", row.best && copyable(details.pinned));
  if (show("converged", timed.length)) drawConvergence(row, trials, timed);
  if (show("why", row.best)) drawKnobCharts(row, timed);
  showFailures(details);
}

function verdictOf(row) {
  if (inProgress(row)) return "This shape has no winner yet: its job has not finished.";
  if (!row.best) return row.counts.ok || !failedIn(row) ? "This search has not finished. If it was stopped, run it again." : "No config was correct.";
  const against = (name, time, ratio) => `${ratio.significant ? times(ratio.value) : "tied with"} ${name} (${micros(time[0])} µs)`;
  const peers = row.peers.map((peer) => against(peer.name, peer.time, peer.ratio));
  return [
    element("b", {}, `${micros(row.best[0])} µs`),
    !row.gain ? ". The default failed." : row.details.winner === row.details.default ? whyDefault(row)
      : `: ${against("the default", row.default, row.gain)}.`,
    peers.length ? ` Timed beside the baselines it took ${micros(row.peers[0].ours[0])} µs: ${peers.join(", ")}.` : null,
  ];
}

function whyDefault({ best, details: { runner_up_us: other } }) {
  if (other === null) return ": the default won, with no other config in the re-benchmark.";
  if (other >= best[0]) return ": nothing beat the default in the re-benchmark.";
  return `: the default was kept. Another config took ${micros(other)} µs, but a gain must be over 1% and beyond the noise.`;
}

// Returns scatter traces of all trials, with the default and the winner highlighted.
function trialPoints(details, timed, x) {
  const entries = (wanted) => timed.filter(wanted).map((trial) => [x(trial), trial.us, trial.text]);
  return [
    points("trial", TRIAL, entries(() => true), { size: 5 }),
    points("default", DEFAULT, entries((trial) => trial.index === details.default), { size: 11 }),
    points("winner", BEST, entries((trial) => trial.index === details.winner), { size: 12, symbol: "star" }),
  ];
}

function drawConvergence(row, trials, timed) {
  const { details } = row, fastest = Math.min(...timed.map((trial) => trial.us));
  const reached = timed.find((trial) => trial.us <= 1.01 * fastest), last = trials.at(-1);
  fill("converged-answer", `It came within 1% of its best at trial ${reached.index + 1} of ${trials.length}, ` +
    `after ${fixed(reached.seconds, 2)} of ${fixed(last.seconds, 2)} s.`);
  // A few very slow trials would flatten the steps of a few percent that matter.
  const top = Math.max(FAR_FROM_BEST * fastest, timed[0].us, details.us[details.default] ?? 0, details.us[details.winner] ?? 0);
  const shown = timed.filter((trial) => trial.us <= top), hidden = timed.length - shown.length;
  fill("off-top", hidden ? `Not drawn: ${plural(hidden, "trial")} over ${micros(top)} µs.` : null);
  const history = (id, title, unit, x) => {
    let best = Infinity;
    const steps = trials.slice(timed[0].index).map((trial) => [x(trial), (best = Math.min(best, trial.us ?? Infinity))]);
    const line = { ...points("best so far", BEST, steps), mode: "lines", hoverinfo: "skip", line: { shape: "hv", color: BEST, width: 1.5 } };
    draw(id, withMarks(title, row), [line, ...trialPoints(details, shown, x)], {
      // The legend takes two lines in a narrow window.
      margin: { l: 10, r: 14, t: 80, b: 10 }, xaxis: axis(unit), yaxis: logAxis("time (µs)", shown.map((trial) => trial.us)),
    });
  };
  history("by-trial", "By trial", "trials", (trial) => trial.index + 1);
  history("by-second", "By search time", "search time (s)", (trial) => trial.seconds);
  const y = Object.values(details.spent);
  const bars = { type: "bar", x: Object.keys(details.spent), y, text: y.map((s) => fixed(s, 1)), marker: { color: TRIAL }, hoverinfo: "skip", textposition: "outside", cliponaxis: false };
  draw("spent", "Where the time went", [bars], { xaxis: axis(""), yaxis: axis("summed over workers (s)") });
}

function drawKnobCharts(row, timed) {
  const { details } = row, ranked = details.importance.toReversed();
  const bars = {
    type: "bar", orientation: "h", marker: { color: BEST }, hoverinfo: "skip", textposition: "outside", cliponaxis: false,
    x: ranked.map((each) => 100 * each.loss), y: ranked.map((each) => escapeHtml(each.knob)), text: ranked.map((each) => `${fixed(100 * each.loss, 1)}%`),
  };
  draw("importance", withMarks("Knob importance: slowdown without the winner's value", row), [bars], {
    margin: { l: 10, r: 50, t: 40, b: 10 },
    xaxis: axis("slowdown of the best config with another value (%)", { rangemode: "nonnegative" }), yaxis: axis("", { type: "category", ticksuffix: " " }),
  });
  drawTiles(row, timed);
  drawParallel(row, timed);
  const known = timed.filter((trial) => trial.spills !== null);
  draw("spills", withMarks("Spills against time", row), trialPoints(details, known, (trial) => trial.spills), {
    xaxis: axis("spilled registers (bytes)", known.some((trial) => trial.spills) ? {} : { tickvals: [0] }), yaxis: logAxis("time (µs)", timed.map((trial) => trial.us)),
  });
  drawGrf("grf", withMarks("Time of the same tiles", row), "µs", details.grf);
}

function drawTiles(row, timed) {
  const { knobs } = row.details, named = ["BLOCK_M", "BLOCK_N"].map((name) => knobs.find((knob) => knob.name === name));
  const [down, across] = named.every(Boolean) ? named : knobs.filter((knob) => knob.values.length > 1);
  if (!across) return draw("tiles", "", []);
  const cells = down.values.map(() => across.values.map(() => null)), fastest = Math.min(...timed.map((trial) => trial.us));
  for (const { index, us } of timed) {
    const line = cells[down.at[index]];
    line[across.at[index]] = Math.min(line[across.at[index]] ?? Infinity, us);
  }
  const [x, y] = [across, down].map((knob) => knob.at[row.details.winner]);
  const outline = { type: "rect", x0: x - 0.5, x1: x + 0.5, y0: y - 0.5, y1: y + 0.5, line: { color: BEST, width: 3 } };
  const text = cells.map((line) => line.map((us) => (us ? micros(us) : "")));
  text[y][x] = `★ ${text[y][x]}`;
  // Every colour of the scale is light, so that dark text can be read on it.
  const heat = {
    type: "heatmap", x: across.values.map(escapeHtml), y: down.values.map(escapeHtml), xgap: 2, ygap: 2, hoverinfo: "skip",
    z: cells.map((line) => line.map((us) => us && us / fastest)), zmin: 1, zmax: 2, colorscale: [[0, "#9AD0F2"], [0.3, "#D6ECFA"], [1, "#F1F3F5"]],
    text, texttemplate: "%{text}", textfont: { color: INK },
    colorbar: { title: { text: "relative to the best", side: "right" }, thickness: 10, outlinewidth: 0, tickvals: [1, 1.5, 2], ticktext: ["1x", "1.5x", "≥2x"] },
  };
  const category = (knob) => axis(escapeHtml(knob.name), { type: "category", showgrid: false });
  draw("tiles", withMarks("Best time in each cell (µs); ★ holds the winner", row), [heat], {
    margin: { l: 10, r: 10, t: 40, b: 10 }, xaxis: category(across), yaxis: category(down), shapes: [outline],
  });
}

// Drawn as lines, because plotly's own parallel coordinates need WebGL.
function drawParallel(row, timed) {
  const { details } = row, varied = details.knobs.filter((knob) => knob.values.length > 1);
  if (!varied.length) return draw("parallel", "", []);
  const all = timed.map((trial) => trial.us), fastest = Math.min(...all), slowest = Math.max(...all);
  const heights = (trial) => [
    ...varied.map((knob) => knob.at[trial.index] / (knob.values.length - 1)),
    Math.log(trial.us / fastest) / (Math.log(slowest / fastest) || 1),
  ];
  const lines = (name, colour, width, wanted) => {
    const entries = timed.filter(wanted).flatMap((trial) => [...heights(trial).map((y, x) => [x, y, trial.text]), [null, null]]);
    return { ...points(name, colour, entries), mode: "lines", line: { color: colour, width } };
  };
  const label = (x, y, text) => ({ x, y, text: escapeHtml(text), showarrow: false, bgcolor: "#FFFFFFE6", font: { size: 11 } });
  const ticks = (knob, x) => knob.values
    .map((value, index) => label(x, index / (knob.values.length - 1), value))
    .filter((_, index) => index % Math.ceil(knob.values.length / 12) === 0);
  const names = [...varied.map((knob) => escapeHtml(knob.name)), "time (µs, log)"];
  draw("parallel", withMarks("Parallel coordinates: one line per config", row), [
    lines("slower", "#D5DADF", 0.7, (trial) => trial.us > NEAR_BEST * fastest),
    lines("within 10% of the best", NEAR, 1.2, (trial) => trial.us <= NEAR_BEST * fastest),
    lines("default", DEFAULT, 7, (trial) => trial.index === details.default),
    lines("winner", BEST, 2.5, (trial) => trial.index === details.winner),
  ], {
    xaxis: axis("", { tickvals: names.map((_, x) => x), ticktext: names, gridcolor: TRIAL, range: [-0.4, varied.length + 0.4], ticklabeloverflow: "allow" }),
    yaxis: { visible: false, range: [-0.08, 1.08] }, margin: { l: 10, r: 60, t: 62, b: 10 },
    annotations: [...varied.flatMap(ticks), label(varied.length, 0, micros(fastest)), label(varied.length, 1, micros(slowest))],
  });
}

function showFailures({ failures, no_command: noCommand }) {
  const cause = ({ count, kind, summary, examples }) => element("details", {},
    element("summary", {}, element("b", {}, `${count} ${kind}`), `: ${truncate(summary, 200)}`),
    examples.map(([config, message, command]) => element("div", {}, code(config), element("pre", {}, message), command ? copyable(command) : null)),
    count > examples.length ? element("div", { className: "hint" }, `And ${count - examples.length} more like these.`) : null);
  fill("failures", element("h3", {}, "What failed here?"), failures.map(cause),
    !failures.length ? element("p", {}, "Nothing.") : noCommand ? element("p", { className: "hint" }, noCommand) : null);
}

function showScreening(screening) {
  if (!show("screened", screening)) return;
  const { configs, total, failed, grf, block_loads: checked } = screening;
  const blockLoads = checked.length ? ` 2D block loads: ${checked.filter(Boolean).length} of ${checked.length} checked.` : "";
  fill("screened-answer", `Of ${plural(total, "config")}, ${configs.filter((each) => each[2] === 0).length} spill nothing, ` +
    `and ${failed} did not compile or do not fit.${blockLoads}`);
  const entries = configs.map(([config, shared, spills]) => [shared / 1024, spills, hover(config)]);
  draw("screened-use", "Spills against shared memory [compile-only]", [points("config", TRIAL, entries)], {
    xaxis: axis("shared memory (KiB)"), yaxis: axis("spilled registers (bytes)"),
  });
  drawGrf("screened-grf", "Spills of the same tiles [compile-only]", "spilled bytes", grf);
}
