// The sections that cover all selected shapes: headline, comparison, summary, roofline and failures.

const NOTES = {
  interpreter: "Times from Triton's interpreter say nothing about a GPU. They only show that a config is correct.",
  stale: "The template, driver or Triton has changed since this was measured. Search it again.",
  "in progress": "A job with this shape is queued or running on the server.",
  "compile-only": "These configs were compiled and never run, so their figures are not times.",
};
const MAX_LABELS = 40;

const nameOf = (row) => `${row.kernel} ${row.shape}`;
// A ratio that is within the noise counts as 1.
const gainOf = (ratio) => (ratio.significant ? ratio.value : 1);
const failedIn = (row) => sum(Object.values(row.counts)) - row.counts.ok;
const inProgress = (row) => row.marks.includes("in progress");
const hasRates = (row) => row.rates && !row.marks.includes("interpreter");
const shapeLink = (row) => [element("button", { onclick: () => openShape(row.id) }, breakable(nameOf(row))), marks(row)];
const deviceColumn = (rows) => unique(rows.map((row) => row.device)).length > 1 &&
  { head: "Device", key: (row) => row.device, cell: (row) => row.device, style: "device" };

// Returns a function that labels a row. The label names the device only if another device has the same shape.
function labeller(rows, maxLength = Infinity) {
  const alike = Map.groupBy(rows, nameOf), shared = (row) => alike.get(nameOf(row)).some((other) => other.device !== row.device);
  return (row) => withMarks(truncate(nameOf(row), maxLength) + (shared(row) ? ` on ${row.device}` : ""), row);
}

function showHeadline(rows, screenings) {
  const present = unique([...rows.flatMap((row) => row.marks), ...screenings.map(() => "compile-only")]);
  fill("notes", present.map((mark) => element("p", { className: "hint" }, marks({ marks: [mark] }), " ", NOTES[mark])));
  const withWinner = rows.filter((row) => row.best), unmarked = withWinner.filter((row) => !row.marks.length);
  if (!rows.length) return fill("answer", "There are no timed results yet. Run ", code("tuner search"), ", then make this report again.");
  if (!withWinner.length) {
    if (rows.some(inProgress)) return fill("answer", "No search has finished yet. The server is working on it.");
    const unfinished = rows.some((row) => row.counts.ok || !failedIn(row));
    return fill("answer", unfinished ? "No search has finished. Run the same command again to resume it." : [
      "No config was correct. Reproduce a failure below with its ", code("tuner run"), " command, fix the cause, and search again with ",
      code("--retry failed"), ".",
    ]);
  }
  // Interpreter and stale results enter the headline only if there are no others.
  const counted = unmarked.length ? unmarked : withWinner, gains = counted.filter((row) => row.gain).map((row) => gainOf(row.gain));
  const faster = gains.filter((gain) => gain > 1).length, withPeers = counted.filter((row) => row.peers.length);
  const strong = (ratios) => element("b", {}, times(geomean(ratios)));
  const names = unique(withPeers.map((row) => row.peers[0].name)), noWinner = rows.filter((row) => !row.best && !row.marks.includes("stale") && !inProgress(row));
  const peers = withPeers.map((row) => gainOf(row.peers[0].ratio));
  const tally = `: ahead on ${peers.filter((ratio) => ratio > 1).length}, behind on ${peers.filter((ratio) => ratio < 1).length}`;
  fill("answer",
    faster ? [`Tuning sped up ${faster} of ${plural(counted.length, "shape")}: `, strong(gains),
      ` the speed of the default configs (geomean of all; at most ${times(Math.max(...gains))}). `]
      : gains.length ? `No config beat the default beyond the noise, on ${plural(counted.length, "shape")}. `
      : `Tuning found a correct config for ${plural(counted.length, "shape")}, where the default fails. `,
    withPeers.length ? ["The winners run at ", strong(peers),
      ` the speed of ${names.length > 1 ? "the fastest vendor or torch kernel" : names[0]}${withPeers.length < counted.length ? `, on ${plural(withPeers.length, "shape")}` : ""}`,
      withPeers.length > 1 ? tally : null, ". "] : null,
    noWinner.length ? element("span", { className: "bad" }, `No winner for ${plural(noWinner.length, "shape")}.`) : null,
    marks({ marks: unique(counted.flatMap((row) => row.marks)) }),
  );
}

function showSummary(rows) {
  if (!show("speedup", rows.length)) return;
  const number = (head, key, cell) => ({ head, key, cell, style: "number" });
  const peer = (row) => row.peers[0], some = (has) => rows.some(has);
  table("summary", [
    { head: "Kernel and shape", key: nameOf, cell: shapeLink, style: "name" },
    deviceColumn(rows),
    number("Default (µs)", (row) => row.default?.[0], (row) => withInterval(row.default) ?? (row.best && "failed")),
    number("Best (µs)", (row) => row.best?.[0], (row) => withInterval(row.best) ?? (inProgress(row) ? null : element("span", { className: "bad" }, "no winner"))),
    number("Speedup", (row) => row.gain && gainOf(row.gain), (row) => row.gain && (row.gain.significant ? times(row.gain.value) : "none")),
    some(peer) && number("Fastest vendor (µs)", (row) => peer(row)?.time[0],
      (row) => peer(row) && [element("small", {}, `${peer(row).name} `), withInterval(peer(row).time)]),
    some(peer) && number("Time beside vendor (µs)", (row) => peer(row)?.ours[0], (row) => peer(row) && withInterval(peer(row).ours)),
    some(peer) && number("vs. vendor", (row) => peer(row) && gainOf(peer(row).ratio),
      (row) => peer(row) && (peer(row).ratio.significant ? times(peer(row).ratio.value) : "tie")),
    some((row) => row.rates?.share) && number("% of peak", (row) => row.rates?.share,
      (row) => (row.rates?.share ? percent(row.rates.share) : null)),
    number("Trials", (row) => sum(Object.values(row.counts)), (row) => fixed(sum(Object.values(row.counts)), 0)),
  ].filter(Boolean), rows);
  show("vendor-note", some(peer));
  show("over-peak-note", some((row) => row.rates?.share > 1));
  fill("count", scrollHint("summary", rows.length));
  drawGains(rows.filter((row) => row.gain || row.peers.length));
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
    series("the fastest vendor kernel", PEER, "diamond", 0.12, (row) => row.peers[0]?.ratio),
  ];
  const names = { tickvals: ranked.map((_, place) => place + 1), ticktext: ranked.map(label).map(escapeHtml), range: [ranked.length + 0.6, 0.4] };
  draw("gains", "The winner's speedup over each baseline, with error bars (hollow: within the noise)", traces, {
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
  const roofOf = (row) => row.device + (row.rates.ceilings_8bit ? ", 8-bit" : "");
  const everyRoof = unique(DATA.studies.filter(hasRates).map(roofOf)), everyKernel = unique(DATA.studies.map((row) => row.kernel));
  const styleFor = (options, all, value) => options[all.indexOf(value) % options.length];
  const groups = [...Map.groupBy(rated, (row) => withMarks(`${row.kernel} on ${roofOf(row)}`, row))];
  const series = (x) => groups.map(([name, members]) => points(escapeHtml(name), styleFor(ROOFS, everyRoof, roofOf(members[0])), members.map((row) => [
    x(row.rates), row.rates.tflops, `${escapeHtml(withMarks(nameOf(row), row))}<br>${ratesOf(row)}`, row.id,
  ]), { symbol: styleFor(SYMBOLS, everyKernel, members[0].kernel) + (members[0].marks.length ? "-open" : ""), size: 8 }));
  const withPeaks = rated.filter((row) => row.rates.ceilings), intensities = rated.map((row) => row.rates.intensity);
  const roofs = [...Map.groupBy(withPeaks, roofOf)].map(([roof, members]) => {
    const { tflops, gb_per_s } = (members.find((row) => !row.marks.length) ?? members[0]).rates.ceilings;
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
      `${withPeaks.length < rated.length ? `, on the ${plural(withPeaks.length, "shape")} whose device's peaks were measured` : ""}.`
    : ["The device's peaks have not been measured. Search again with ", code("--peers"), " to add them."]);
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
  const count = { head: "Trials", key: (c) => c.count, cell: (c) => fixed(c.count, 0), style: "number" };
  table("causes", [
    count,
    { head: "Shapes", key: (c) => c.shapes, cell: (c) => fixed(c.shapes, 0), style: "number" },
    { head: "Status", key: (c) => c.kind, cell: (c) => c.kind, style: "short" },
    { head: "Example message", key: (c) => c.summary, cell: (c) => truncate(c.summary, 200) },
    { head: "Example shape", key: (c) => nameOf(c.row), cell: (c) => shapeLink(c.row), style: "name" },
  ], causes, count, -1);
}

function showChanges(changes, rows) {
  if (!show("changed", changes)) return;
  const bad = (row) => ["failed", "slower"].includes(row.verdict), count = (test) => rows.filter(test).length;
  const oneSided = count((row) => ["new", "missing"].includes(row.verdict));
  const devices = unique(rows.map((row) => row.device)), named = `${changes.before} to ${changes.after}`;
  fill("changed-answer", `From ${named}${devices.length === 1 && devices[0] !== named ? ` (${devices[0]})` : ""}: `, oneSided === rows.length ? "no shape is on both sides." : [
    element("span", { className: count(bad) ? "bad" : "" }, plural(count(bad), "regression")),
    `, ${count((row) => row.verdict === "faster")} faster, and ${count((row) => row.verdict === "same")} the same.`,
    oneSided ? ` On one side only: ${plural(oneSided, "shape")}.` : null]);
  const time = (head, side) => ({ head, key: (row) => row[side]?.[0], cell: (row) => withInterval(row[side]), style: "number" });
  const verdict = (row) => (row.verdict === "mended" ? "fixed" : row.verdict);
  const signed = (change) => `${change > 0 ? "+" : ""}${fixed(100 * change, 1)}%`;
  table("changes", [
    { head: "Verdict", key: verdict, cell: (row) => element("span", { className: bad(row) ? "bad" : "" }, verdict(row)), style: "short" },
    { head: "Kernel and shape", key: nameOf, cell: (row) => [breakable(nameOf(row)), marks(row)], style: "name" },
    deviceColumn(rows),
    time("Before (µs)", "before"),
    time("After (µs)", "after"),
    { head: "Time", key: (row) => row.change, cell: (row) => (row.change === null ? null : signed(row.change)), style: "number" },
    { head: "Changed knobs", key: (row) => row.knobs, cell: (row) => row.knobs },
  ].filter(Boolean), rows);
  fill("changes-count", scrollHint("changes", rows.length));
}
