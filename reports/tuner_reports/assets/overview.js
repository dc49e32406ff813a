// The sections that cover all selected shapes: headline, summary, roofline and failures.

const NOTES = {
  interpreter: "Times from Triton's interpreter say nothing about a GPU. They only show that a config is correct.",
  stale: "The template, driver or Triton has changed since this was measured. Search it again.",
  "in progress": "A job with this shape is queued or running on the server.",
  before: "The first side's shapes have this mark. The sections below cover the second side, unless the menus leave none of it.",
  "compile-only": "These configs were compiled and never run, so their figures are not times.",
};
const MAX_LABELS = 40;

const nameOf = (row) => `${row.kernel} ${row.shape}`;
// A ratio that is within the noise counts as 1.
const gainOf = (ratio) => (ratio.significant ? ratio.value : 1);
const failedIn = (row) => sum(Object.values(row.counts)) - row.counts.ok;
const inProgress = (row) => row.marks.includes("in progress");
const hasRates = (row) => row.rates && !row.marks.includes("interpreter");
const baselineOf = (row) => row.peers.find((each) => each.is_baseline);
const shapeLink = (row) => [studyLink(row, breakable(nameOf(row))), marks(row)];
const deviceColumn = (rows) => unique(rows.map((row) => row.device)).length > 1 &&
  { head: "Device", key: (row) => row.device, cell: (row) => row.device, style: "device" };

// Returns a function that labels a row. The label names the device only if another device has the same shape.
function labeller(rows, maxLength = Infinity) {
  const alike = Map.groupBy(rows, nameOf), shared = (row) => alike.get(nameOf(row)).some((other) => other.device !== row.device);
  return (row) => withMarks(truncate(nameOf(row), maxLength) + (shared(row) ? ` on ${row.device}` : ""), row);
}

function showNotes(rows, screenings) {
  const present = unique([...rows.flatMap((row) => row.marks), ...screenings.map(() => "compile-only")]);
  fill("notes", present.map((mark) => element("p", { className: "hint" }, marks({ marks: [mark] }), " ", NOTES[mark])));
}

function showHeadline(rows) {
  const withWinner = rows.filter((row) => row.best), unmarked = withWinner.filter((row) => !row.marks.length);
  if (!rows.length) return fill("answer", "There are no timed results yet. Run ", code("tuner search"), ", then make this report again.");
  if (!withWinner.length) {
    if (rows.some(inProgress)) return fill("answer", "No search has finished yet. The server is working on it.");
    const unfinished = rows.some((row) => row.counts.ok || !failedIn(row));
    return fill("answer", unfinished ? "No search has finished. If one was stopped, run the same command again to resume it." : [
      "No config was correct. ",
      rows.some((row) => row.details.no_command) ? "Read the errors below" : ["Reproduce a failure below with its ", code("tuner run"), " command"],
      ", fix the cause, and search again with ",
      element("code", { style: "white-space: nowrap" }, "--retry failed"), ".",
    ]);
  }
  // Interpreter and stale results enter the headline only if there are no others.
  const noWinner = rows.filter((row) => !row.best && !row.marks.includes("stale") && !inProgress(row));
  const current = withWinner.filter((row) => !row.marks.includes("stale"));
  const counted = [...[unmarked, current, withWinner].find((each) => each.length), ...noWinner];
  fill("answer", [...Map.groupBy(counted, (row) => row.device)].map(([device, own]) => element("p", {}, headlineOf(device, own))));
}

function headlineOf(device, rows) {
  const counted = rows.filter((row) => row.best), noWinner = rows.length - counted.length;
  const gains = counted.filter((row) => row.gain).map((row) => gainOf(row.gain)), faster = gains.filter((gain) => gain > 1).length;
  const strong = (ratios) => element("b", {}, times(geomean(ratios)));
  const baselines = counted.filter((row) => !row.marks.includes("interpreter")).map(baselineOf).filter(Boolean), names = unique(baselines.map((each) => each.name));
  const ratios = baselines.map((each) => gainOf(each.ratio));
  const tally = `: ahead on ${ratios.filter((ratio) => ratio > 1).length}, behind on ${ratios.filter((ratio) => ratio < 1).length}`;
  return [
    `On ${device}, `,
    // A mean of the interpreter's speedups would say nothing about a GPU.
    counted.some((row) => row.marks.includes("interpreter")) ? `tuning found a correct config for ${plural(counted.length, "shape")}. `
      : faster ? [`tuning sped up ${faster} of ${plural(counted.length, "shape")}: `, strong(gains),
      ` the speed of the default configs (geomean of all; at most ${times(Math.max(...gains))}). `]
      : gains.length ? `no config beat the default beyond the noise, on ${plural(counted.length, "shape")}. `
      : counted.length ? `tuning found a correct config for ${plural(counted.length, "shape")}, where the default fails. ` : null,
    ratios.length ? ["The winners run at ", strong(ratios),
      ` the speed of ${names.length > 1 ? "the fastest baseline" : names[0]}${ratios.length < counted.length ? `, on ${plural(ratios.length, "shape")}` : ""}`,
      ratios.length > 1 ? tally : null, ". "] : null,
    noWinner ? element("span", { className: "bad" }, `${counted.length ? "There" : "there"} is no winner for ${plural(noWinner, "shape")}.`) : null,
    marks({ marks: unique(rows.flatMap((row) => row.marks)) }),
  ];
}

function showSummary(rows) {
  if (!show("speedup", rows.length)) return;
  const trials = (row) => sum(Object.values(row.counts)), hasBaselines = rows.some(baselineOf);
  const baselineColumn = (head, key, cell) => hasBaselines &&
    numberColumn(head, (row) => baselineOf(row) && key(baselineOf(row)), (row) => baselineOf(row) && cell(baselineOf(row)));
  table("summary", [
    { head: "Kernel and shape", key: nameOf, cell: shapeLink, style: "name" },
    deviceColumn(rows),
    numberColumn("Default (µs)", (row) => row.default?.[0], (row) => withInterval(row.default) ?? (row.best && "failed")),
    numberColumn("Best (µs)", (row) => row.best?.[0], (row) => withInterval(row.best) ?? (inProgress(row) ? null : element("span", { className: "bad" }, "no winner"))),
    numberColumn("Speedup", (row) => row.gain && gainOf(row.gain), (row) => row.gain && (row.gain.significant ? times(row.gain.value) : "none")),
    baselineColumn("Fastest baseline (µs)", (each) => each.time[0], (each) => [element("small", {}, `${each.name} `), withInterval(each.time)]),
    baselineColumn("Time beside baseline (µs)", (each) => each.ours[0], (each) => withInterval(each.ours)),
    baselineColumn("vs. baseline", (each) => gainOf(each.ratio), (each) => (each.ratio.significant ? times(each.ratio.value) : "tie")),
    rows.some((row) => row.rates?.share) && numberColumn("% of peak", (row) => row.rates?.share,
      (row) => (row.rates?.share ? percent(row.rates.share) : null)),
    numberColumn("Trials", trials, (row) => fixed(trials(row), 0)),
  ], rows);
  show("baseline-note", hasBaselines);
  show("over-peak-note", rows.some((row) => row.rates?.share > 1));
  fill("count", scrollHint("summary", rows.length));
  drawGains(rows.filter((row) => row.gain || baselineOf(row)));
}

function drawGains(rows) {
  const ranked = [...rows].sort((a, b) => (b.gain ? gainOf(b.gain) : 0) - (a.gain ? gainOf(a.gain) : 0));
  const labelled = ranked.length <= MAX_LABELS, label = labeller(rows, 80);
  const series = (name, colour, symbol, shift, ratioOf) => {
    const have = ranked.map((row, place) => [row, ratioOf(row), place + 1]).filter(([, ratio]) => ratio);
    const entries = have.map(([row, ratio, place]) => [ratio.value, place + shift,
      `${escapeHtml(label(row))}<br>${escapeHtml(row.device)}<br>${times(ratio.value)} ${name}`, row.id]);
    const error_x = {
      array: have.map(([, r]) => r.high - r.value), arrayminus: have.map(([, r]) => r.value - r.low), color: colour, thickness: 1, width: 0,
    };
    const symbols = have.map(([, ratio]) => symbol + (ratio.significant ? "" : "-open"));
    return { ...points(name, colour, entries, { symbol: symbols, size: labelled ? 9 : 5 }), error_x };
  };
  const traces = [
    series("the default", DEFAULT, "circle", -0.12, (row) => row.gain),
    series("the fastest baseline", BASELINE, "diamond", 0.12, (row) => baselineOf(row)?.ratio),
  ];
  const names = { tickvals: ranked.map((_, place) => place + 1), ticktext: ranked.map(label).map(escapeHtml), range: [ranked.length + 0.6, 0.4] };
  draw("gains", "The winner's speedup, with error bars (hollow: within the noise)", traces, {
    height: labelled ? 130 + 22 * ranked.length : 380, showlegend: true,
    xaxis: logAxis("speedup (x)", [1, ...traces.flatMap((trace) => trace.x)], { nticks: 12 }),
    yaxis: labelled ? axis("", names) : axis("shapes, ranked by speedup", { autorange: "reversed" }),
    shapes: [{ type: "line", x0: 1, x1: 1, yref: "paper", y0: 0, y1: 1, line: { color: INK, width: 1 } }],
  }, openShape);
}

function showPeak(rows) {
  const rated = rows.filter(hasRates);
  if (!show("peak", rated.length)) return;
  // A point has the colour of its roofline. Colours are assigned over all data, so they do not change with the selection.
  const roofOf = (row) => `${row.device}, ${row.rates.peak}`;
  const everyRoof = unique(DATA.studies.filter(hasRates).map(roofOf)), everyKernel = unique(DATA.studies.map((row) => row.kernel));
  const styleFor = (options, all, value) => options[all.indexOf(value) % options.length];
  const groups = [...Map.groupBy(rated, (row) => withMarks(`${row.kernel} on ${roofOf(row)}`, row))];
  const series = (x) => groups.map(([name, members]) => points(escapeHtml(name), styleFor(ROOFS, everyRoof, roofOf(members[0])), members.map((row) => [
    x(row.rates), row.rates.tflops, `${escapeHtml(withMarks(nameOf(row), row))}<br>${ratesOf(row)}`, row.id,
  ]), { symbol: styleFor(SYMBOLS, everyKernel, members[0].kernel) + (members[0].marks.length ? "-open" : ""), size: 8 }));
  const withPeaks = rated.filter((row) => row.rates.ceilings), intensities = rated.map((row) => row.rates.intensity);
  const roofs = [...Map.groupBy(withPeaks, (row) => `${roofOf(row)} ${row.rates.ceilings.tflops}`).values()].map(([row]) => {
    const { tflops, gb_per_s } = row.rates.ceilings, roof = roofOf(row);
    const ridge = (1e3 * tflops) / gb_per_s, x = [Math.min(ridge, ...intensities) / 2, ridge, 2 * Math.max(ridge, ...intensities)];
    return {
      name: `${escapeHtml(roof)}: ${fixed(tflops, 0)} TFLOP/s, ${fixed(gb_per_s, 0)} GB/s`, mode: "lines", hoverinfo: "skip",
      x, y: x.map((intensity) => Math.min(tflops, (intensity * gb_per_s) / 1e3)),
      line: { color: styleFor(ROOFS, everyRoof, roof), width: 1.5, dash: styleFor(["solid", "dash", "dot"], everyRoof, roof) },
    };
  });
  const shares = withPeaks.map((row) => row.rates.share);
  fill("peak-answer", show("peak-note", shares.length)
    ? `The winners reach ${percent(geomean(shares))} (geomean) of the compute or memory peak, whichever is closer` +
      `${withPeaks.length < rated.length ? `, on the ${plural(withPeaks.length, "shape")} whose device and dtype have a measured peak` : ""}.`
    : ["No peak has been measured for this device and dtype. Search again with ", code("--peers"), " to add it."]);
  // The chart grows with its legend, which would otherwise squash the plot.
  const chart = (id, title, traces, x) => draw(id, title, traces, {
    height: 390 + 19 * traces.length, showlegend: true, margin: { l: 10, r: 14, t: 40, b: 10 }, legend: { yref: "container", y: 0, x: 0 },
    xaxis: logAxis(x, traces.flatMap((trace) => trace.x)), yaxis: logAxis("throughput (TFLOP/s)", traces.flatMap((trace) => trace.y)),
  }, openShape);
  chart("roofline", "Roofline", [...series((rates) => rates.intensity), ...roofs], "arithmetic intensity (FLOP per byte)");
  chart("throughput", "Throughput against size", series((rates) => rates.flops / 1e9), "work (GFLOP)");
}

function ratesOf({ rates: { tflops, gb_per_s, ceilings, share } }) {
  const both = `${fixed(tflops, 1)} TFLOP/s and ${fixed(gb_per_s, 0)} GB/s`;
  if (!ceilings) return both;
  return `${both}: ${percent(share)} of the measured ${tflops / ceilings.tflops > gb_per_s / ceilings.gb_per_s ? "compute" : "memory"} peak`;
}

function showCauses(rows) {
  const all = rows.flatMap((row) => row.details.failures.map((failure) => ({ row, ...failure })));
  if (!show("failed", all.length)) return;
  const causes = [...Map.groupBy(all, (each) => `${each.kind} ${each.cause}`).values()].map((group) => ({
    ...group[0], count: sum(group.map((each) => each.count)), shapes: group.length,
  }));
  table("causes", [
    numberColumn("Trials", (c) => c.count, (c) => fixed(c.count, 0)),
    numberColumn("Shapes", (c) => c.shapes, (c) => fixed(c.shapes, 0)),
    { head: "Status", key: (c) => c.kind, cell: (c) => c.kind, style: "short" },
    { head: "Example message", key: (c) => c.summary, cell: (c) => truncate(c.summary, 200) },
    { head: "Example shape", key: (c) => nameOf(c.row), cell: (c) => shapeLink(c.row), style: "name" },
  ], causes, "-trials");
}
