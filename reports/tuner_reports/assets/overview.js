// The answers over all chosen shapes.

const NOTES = {
  interpreter: "Times from Triton's interpreter say nothing about a GPU. They only show that a config is correct.",
  stale: "The template, driver or Triton has changed since this was measured. Search it again.",
  "compile-only": "These configs were compiled and never run, so their figures are not times.",
};
const MOST_LABELS = 40;

const nameOf = (row) => `${row.kernel} ${row.shape}`;
const gainOf = (ratio) => (ratio.real ? ratio.value : 1);
const failedIn = (row) => sum(Object.values(row.counts)) - row.counts.ok;
const isRated = (row) => row.rates && !row.marks.includes("interpreter");
const opener = (row) => [element("button", { onclick: () => openShape(row.id) }, breakable(nameOf(row))), marks(row)];
const deviceColumn = (rows) => unique(rows.map((row) => row.device)).length > 1 &&
  { head: "Device", key: (row) => row.device, cell: (row) => row.device, style: "device" };

// Labels are long, so they name the device only where the shape alone would not tell rows apart.
function labeller(rows, most = Infinity) {
  const alike = Map.groupBy(rows, nameOf), shared = (row) => alike.get(nameOf(row)).some((other) => other.device !== row.device);
  return (row) => marked(cut(nameOf(row), most) + (shared(row) ? ` on ${row.device}` : ""), row);
}

function showAnswer(rows, screenings) {
  const present = unique([...rows.flatMap((row) => row.marks), ...screenings.map(() => "compile-only")]);
  fill("notes", present.map((mark) => element("p", { className: "hint" }, marks({ marks: [mark] }), " ", NOTES[mark])));
  const won = rows.filter((row) => row.best), sound = won.filter((row) => !row.marks.length);
  if (!rows.length) return fill("answer", "There are no timed results yet. Run ", code("tuner search"), ", then make this report again.");
  if (!won.length) {
    const unfinished = rows.some((row) => row.counts.ok || !failedIn(row));
    return fill("answer", unfinished ? "No search has finished. Run the same command again to go on." : [
      "No config was correct. Reproduce a failure below with its ", code("tuner run"), " command, mend the cause, and search again with ",
      code("--retry failed"), ".",
    ]);
  }
  // Marked results speak only where there are no others.
  const counted = sound.length ? sound : won, gains = counted.filter((row) => row.gain).map((row) => gainOf(row.gain));
  const faster = gains.filter((gain) => gain > 1).length, raced = counted.filter((row) => row.peers.length);
  const strong = (ratios) => element("b", {}, times(geomean(ratios)));
  const names = unique(raced.map((row) => row.peers[0].name)), lost = rows.filter((row) => !row.best && !row.marks.includes("stale"));
  const peers = raced.map((row) => gainOf(row.peers[0].ratio));
  const tally = `: ahead on ${peers.filter((ratio) => ratio > 1).length}, behind on ${peers.filter((ratio) => ratio < 1).length}`;
  fill("answer",
    faster ? [`Tuning sped up ${faster} of ${plural(counted.length, "shape")}: `, strong(gains),
      ` the speed of the default configs (geomean of all; at most ${times(Math.max(...gains))}). `]
      : gains.length ? `No config beat the default beyond the noise, on ${plural(counted.length, "shape")}. `
      : `Tuning found a correct config for ${plural(counted.length, "shape")}, where the default fails. `,
    raced.length ? ["The winners run at ", strong(peers),
      ` the speed of ${names.length > 1 ? "the fastest peer" : names[0]}${raced.length < counted.length ? `, on ${plural(raced.length, "shape")}` : ""}`,
      raced.length > 1 ? tally : null, ". "] : null,
    lost.length ? element("span", { className: "bad" }, `No winner for ${plural(lost.length, "shape")}.`) : null,
    marks({ marks: unique(counted.flatMap((row) => row.marks)) }),
  );
}

function showSummary(rows) {
  if (!show("bought", rows.length)) return;
  const number = (head, key, cell) => ({ head, key, cell, style: "number" });
  const peer = (row) => row.peers[0], some = (has) => rows.some(has);
  table("summary", [
    { head: "Kernel and shape", key: nameOf, cell: opener, style: "name" },
    deviceColumn(rows),
    number("Default (µs)", (row) => row.default?.[0], (row) => withInterval(row.default) ?? (row.best && "failed")),
    number("Best (µs)", (row) => row.best?.[0], (row) => withInterval(row.best) ?? element("span", { className: "bad" }, "no winner")),
    number("Gain", (row) => row.gain && gainOf(row.gain), (row) => row.gain && (row.gain.real ? times(row.gain.value) : "none")),
    some(peer) && number("Fastest peer (µs)", (row) => peer(row)?.time[0],
      (row) => peer(row) && [element("small", {}, `${peer(row).name} `), withInterval(peer(row).time)]),
    some(peer) && number("Raced (µs)", (row) => peer(row)?.ours[0], (row) => peer(row) && withInterval(peer(row).ours)),
    some(peer) && number("Against it", (row) => peer(row) && gainOf(peer(row).ratio),
      (row) => peer(row) && (peer(row).ratio.real ? times(peer(row).ratio.value) : "level")),
    some((row) => row.rates?.share) && number("Of limit", (row) => row.rates?.share,
      (row) => (row.rates?.share ? percent(row.rates.share) : null)),
    number("Trials", (row) => sum(Object.values(row.counts)), (row) => fixed(sum(Object.values(row.counts)), 0)),
  ].filter(Boolean), rows);
  show("race-note", some(peer));
  show("past-note", some((row) => row.rates?.share > 1));
  fill("count", scrollHint("summary", rows.length));
  drawGains(rows.filter((row) => row.gain || row.peers.length));
}

function drawGains(rows) {
  const ranked = [...rows].sort((a, b) => (b.gain ? gainOf(b.gain) : 0) - (a.gain ? gainOf(a.gain) : 0));
  const labelled = ranked.length <= MOST_LABELS, label = labeller(rows, 80);
  const series = (name, colour, symbol, shift, ratioOf) => {
    const have = ranked.map((row, place) => [row, ratioOf(row), place + 1]).filter(([, ratio]) => ratio);
    const entries = have.map(([row, ratio, place]) => [ratio.value, place + shift,
      `${plain(label(row))}<br>${plain(row.device)}<br>${times(ratio.value)} ${name}`, row.id]);
    const error_x = {
      array: have.map(([, r]) => r.high - r.value), arrayminus: have.map(([, r]) => r.value - r.low), color: colour, thickness: 1, width: 0,
    };
    const symbols = have.map(([, ratio]) => symbol + (ratio.real ? "" : "-open"));
    return { ...points(name, colour, entries, { symbol: symbols, size: labelled ? 9 : 5 }), error_x };
  };
  const traces = [
    series("the default", DEFAULT, "circle", -0.12, (row) => row.gain),
    series("the fastest peer", PEER, "diamond", 0.12, (row) => row.peers[0]?.ratio),
  ];
  const names = { tickvals: ranked.map((_, place) => place + 1), ticktext: ranked.map(label).map(plain), range: [ranked.length + 0.6, 0.4] };
  draw("gains", "The winner's speed against each rival, with intervals (hollow: within the noise)", traces, {
    height: labelled ? 130 + 22 * ranked.length : 380, showlegend: true,
    xaxis: logAxis("their time over ours (x)", [1, ...traces.flatMap((trace) => trace.x)], { nticks: 12 }),
    yaxis: labelled ? axis("", names) : axis("shapes, ranked by gain", { autorange: "reversed" }),
    shapes: [{ type: "line", x0: 1, x1: 1, yref: "paper", y0: 0, y1: 1, line: { color: INK, width: 1 } }],
  }, openShape);
}

function showLimit(rows) {
  const rated = rows.filter(isRated);
  if (!show("limit", rated.length)) return;
  // A point has the colour of the roof that it is judged against, and keeps it when the selection changes.
  const roofOf = (row) => row.device + (row.rates.ceilings_8bit ? ", 8-bit" : "");
  const everyRoof = unique(DATA.studies.filter(isRated).map(roofOf)), everyKernel = unique(DATA.studies.map((row) => row.kernel));
  const pick = (options, all, value) => options[all.indexOf(value) % options.length];
  const groups = [...Map.groupBy(rated, (row) => marked(`${row.kernel} on ${roofOf(row)}`, row))];
  const series = (x) => groups.map(([name, members]) => points(plain(name), pick(ROOFS, everyRoof, roofOf(members[0])), members.map((row) => [
    x(row.rates), row.rates.tflops, `${plain(marked(nameOf(row), row))}<br>${ratesOf(row)}`, row.id,
  ]), { symbol: pick(SYMBOLS, everyKernel, members[0].kernel) + (members[0].marks.length ? "-open" : ""), size: 8 }));
  const limited = rated.filter((row) => row.rates.ceilings), intensities = rated.map((row) => row.rates.intensity);
  const roofs = [...Map.groupBy(limited, roofOf)].map(([roof, members]) => {
    const { tflops, gb_per_s } = (members.find((row) => !row.marks.length) ?? members[0]).rates.ceilings;
    const ridge = (1e3 * tflops) / gb_per_s, x = [Math.min(ridge, ...intensities) / 2, ridge, 2 * Math.max(ridge, ...intensities)];
    return {
      name: `${plain(roof)}: ${fixed(tflops, 0)} TFLOP/s, ${fixed(gb_per_s, 0)} GB/s`, mode: "lines", hoverinfo: "skip",
      x, y: x.map((intensity) => Math.min(tflops, (intensity * gb_per_s) / 1e3)),
      line: { color: pick(ROOFS, everyRoof, roof), width: 1.5, dash: pick(["solid", "dash", "dot"], everyRoof, roof) },
    };
  });
  const shares = limited.map((row) => row.rates.share);
  fill("limit-answer", show("limit-note", shares.length)
    ? `The winners reach ${percent(geomean(shares))} (geomean) of the nearer ceiling, compute or memory` +
      `${limited.length < rated.length ? `, on the ${plural(limited.length, "shape")} whose device has ceilings` : ""}.`
    : ["The device's ceilings are not measured. Search again with ", code("--peers"), " to add them."]);
  // The legend gets room of its own, or a long one would flatten the plot.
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
  return `${both}: ${percent(share)} of the measured ${tflops / ceilings.tflops > gb_per_s / ceilings.gb_per_s ? "compute" : "memory"} ceiling`;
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
    { head: "Message, such as", key: (c) => c.gist, cell: (c) => cut(c.gist, 200) },
    { head: "Reproduce it under", key: (c) => nameOf(c.row), cell: (c) => opener(c.row), style: "name" },
  ], causes, count, -1);
}

function showChanges(changes, rows) {
  if (!show("changed", changes)) return;
  const bad = (row) => ["failed", "slower"].includes(row.verdict), count = (test) => rows.filter(test).length;
  const lone = count((row) => ["new", "missing"].includes(row.verdict));
  const devices = unique(rows.map((row) => row.device)), named = `${changes.before} to ${changes.after}`;
  fill("changed-answer", `From ${named}${devices.length === 1 && devices[0] !== named ? ` (${devices[0]})` : ""}: `, lone === rows.length ? "no shape is on both sides." : [
    element("span", { className: count(bad) ? "bad" : "" }, plural(count(bad), "regression")),
    `, ${count((row) => row.verdict === "faster")} faster, and ${count((row) => row.verdict === "same")} the same.`,
    lone ? ` On one side only: ${plural(lone, "shape")}.` : null]);
  const time = (head, side) => ({ head, key: (row) => row[side]?.[0], cell: (row) => withInterval(row[side]), style: "number" });
  const signed = (change) => `${change > 0 ? "+" : ""}${fixed(100 * change, 1)}%`;
  table("changes", [
    { head: "Verdict", key: (row) => row.verdict, cell: (row) => element("span", { className: bad(row) ? "bad" : "" }, row.verdict), style: "short" },
    { head: "Kernel and shape", key: nameOf, cell: (row) => [breakable(nameOf(row)), marks(row)], style: "name" },
    deviceColumn(rows),
    time("Before (µs)", "before"),
    time("After (µs)", "after"),
    { head: "Time", key: (row) => row.change, cell: (row) => (row.change === null ? null : signed(row.change)), style: "number" },
    { head: "The winner's knobs", key: (row) => row.knobs, cell: (row) => row.knobs },
  ].filter(Boolean), rows);
  fill("changes-count", scrollHint("changes", rows.length));
}
