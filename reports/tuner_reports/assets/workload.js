// The section on a program, a model or a file that was tuned: its kernels' times on one device, weighted by call count.

const COUNT_NOTES = {
  program: "It covers one run's captured Triton launches, each timed on the first inputs that its key was called with. " +
    "Kernels that were not searched, torch's own kernels and host time are not in it. Before is the fastest of the program's own configs that was timed.",
  model: "A shape's count is the most calls that one pass of the model makes with it, and the passes of all token counts are added up. " +
    "So the total is not the time of one pass, and the largest token counts weigh most. Other ops and host time are not in it. Before is our default config, not the stock model.",
  file: "It covers only the calls that were listed. Other ops and host time are not in it. Before is our default config, not the kernel that made those calls.",
};
const MAX_LISTED = 5;

function duration(us) {
  const [scale, unit] = us >= 1e6 ? [1e6, "s"] : us >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  return `${fixed(us / scale, us / scale < 100 ? 2 : 1)} ${unit}`;
}

// A share that would round to 0 reads as "<1%" or "<0.1%".
const smallPercent = (share, digits) => (100 * share < 10 ** -digits ? `<${fixed(10 ** -digits, digits)}%` : `${fixed(100 * share, digits)}%`);

// Adds up some shapes of one workload. The times are null if none of the shapes has a time.
function totalOf(shapes) {
  const timed = shapes.filter((row) => row.after), weighted = (us) => (timed.length ? sum(timed.map((row) => row.calls * us(row))) : null);
  return {
    shapes, timed, calls: sum(shapes.map((row) => row.calls)),
    before: weighted((row) => row.before ?? row.after), after: weighted((row) => row.after),
    saved: weighted((row) => (row.before ?? row.after) - row.after),
    compared: timed.filter((row) => row.baseline), behind: timed.filter((row) => row.baseline?.lead),
    lead: weighted((row) => row.baseline?.lead ?? 0),
    wrong: sum(shapes.map((row) => row.wrong)), ownWrong: sum(shapes.map((row) => row.own_wrong.length)),
  };
}

const workloadShape = (row) => (row.id === null ? breakable(nameOf(row)) : shapeLink(DATA.studies[row.id]));

function showWorkload(workload, kernel) {
  if (!show("ran", workload)) return;
  const shapes = workload.shapes.filter((row) => matches(kernel, row.kernel)), total = totalOf(shapes);
  const interpreted = shapes.some((row) => DATA.studies[row.id]?.marks.includes("interpreter"));
  const subject = [shapes.length < workload.shapes.length ? `${kernel} in ` : null, code(workload.name), ` on ${workload.device}`,
    workload.kind === "model" && total.timed.length ? ", summed over all its token counts" : null];
  fill("ran-answer", total.timed.length ? savingOf(total, subject)
    : [subject, `: ${plural(total.calls, "call")} of ${plural(shapes.length, "shape")}. `,
      interpreted ? "Interpreter times say nothing about a GPU, so they are not added up." : "None of them has a current winner."]);
  fill("ran-findings", [wrongFinding(total, workload.kind), untunedFinding(total), baselineFinding(total)].filter(Boolean).map((parts) => element("li", {}, parts)));

  const untimed = shapes.length - total.timed.length, noBefore = total.timed.filter((row) => !row.before).length;
  fill("ran-note", total.timed.length ? [
    `The total is calls times time per call, for ${untimed ? `${total.timed.length} of ` : ""}${plural(shapes.length, "shape")}. `,
    untimed ? "The others have no current winner. " : null, COUNT_NOTES[workload.kind], " A gain within the noise counts as none",
    noBefore ? `, as does that of ${plural(noBefore, "shape")} with no correct config before.` : ".",
  ] : null);

  const kernels = [...Map.groupBy(shapes, (row) => row.kernel)].map(([name, members]) => ({ name, ...totalOf(members) }));
  const sort = total.timed.length ? "-tuned" : "-calls", figures = figureColumns(total);
  fill("ran-title", total.timed.length ? "Which kernels take the time?" : "Which kernels are called?");
  table("ran-kernels", [
    { head: "Kernel", key: (row) => row.name, cell: (row) => row.name, style: "name" },
    numberColumn("Shapes", (row) => row.shapes.length, (row) => fixed(row.shapes.length, 0)), ...figures,
  ], kernels, sort);
  const shapeCell = ({ shapes: [row] }) => [workloadShape(row), row.untuned ? element("mark", {}, "own autotuner") : null];
  table("ran-shapes", [
    { head: "Kernel and shape", key: (row) => nameOf(row.shapes[0]), cell: shapeCell, style: "name" }, ...figures,
  ], shapes.map((row) => ({ id: row.id, ...totalOf([row]) })), sort);
  fill("ran-count", scrollHint("ran-shapes", shapes.length));
}

function savingOf(total, subject) {
  const calls = sum(total.timed.map((row) => row.calls));
  const of = `${fixed(calls, 0)}${calls < total.calls ? ` of ${fixed(total.calls, 0)}` : ""} kernel call${total.calls === 1 ? "" : "s"}`;
  return total.saved ? [
    subject, ": tuning saved ", element("b", {}, `${duration(total.saved)} (${smallPercent(total.saved / total.before, 1)})`),
    ` over ${of}, from ${duration(total.before)} to ${duration(total.after)}.`,
  ] : [subject, `: tuning saved nothing beyond the noise. The total over ${of} is ${duration(total.after)}.`];
}

// Lists the first few of some shapes, each with a remark.
const someShapes = (rows, remark) => element("ul", {},
  rows.slice(0, MAX_LISTED).map((row) => element("li", {}, workloadShape(row), ": ", remark(row))),
  rows.length > MAX_LISTED ? element("li", {}, `And ${plural(rows.length - MAX_LISTED, "more shape")}, in the table below.`) : null);

function untunedFinding({ shapes }) {
  const untuned = shapes.filter((row) => row.untuned).sort((a, b) => b.calls - a.calls);
  if (!untuned.length) return null;
  return [`${plural(untuned.length, "shape")} ${untuned.length === 1 ? "has no result, and is" : "have no result, and are"} left to the program's own autotuner.`,
    someShapes(untuned, (row) => truncate(row.untuned, 200))];
}

function baselineFinding({ compared, behind, lead }) {
  if (!compared.length) return null;
  const among = `the ${plural(compared.length, "shape")} timed beside one`, leadOf = (row) => row.calls * row.baseline.lead;
  if (!behind.length) return `No baseline is ahead on ${among}.`;
  return [`A baseline is still ahead on ${behind.length} of ${among}, by ${duration(lead)} in all.`,
    someShapes(behind.toSorted((a, b) => leadOf(b) - leadOf(a)), (row) => `${row.baseline.name}, by ${duration(leadOf(row))} over ${plural(row.calls, "call")}`)];
}

function wrongFinding({ shapes, wrong, ownWrong }, kind) {
  const searched = shapes.filter((row) => row.id !== null).length;
  if (!wrong) return searched ? `No config was found wrong on the ${plural(searched, "shape")} with results.` : null;
  const own = kind === "program" ? "the program's own" : "the default";
  const affected = shapes.filter((row) => row.wrong).sort((a, b) => b.own_wrong.length - a.own_wrong.length);
  const remark = (row) => (row.own_wrong.length ? [`${own} `, code(row.own_wrong[0]), row.wrong > 1 ? `, and ${row.wrong - 1} more` : null] : plural(row.wrong, "config"));
  return [element("span", { className: "bad" }, `${plural(wrong, "config")} gave a wrong result`),
    ownWrong ? `, including ${fixed(ownWrong, 0)} that may be in use today.` : ".", someShapes(affected, remark)];
}

// Returns the columns that the table of kernels and the table of shapes share.
function figureColumns(total) {
  const timed = total.timed.length, time = (head, field) => timed && numberColumn(head, (row) => row[field], (row) => row[field] && duration(row[field]));
  const share = (row) => [element("meter", { value: row.after / total.after }), element("span", {}, smallPercent(row.after / total.after, 0))];
  const lead = (row) => (row.shapes.length > 1 ? plural(row.behind.length, "shape") : row.behind[0].baseline.name);
  return [
    numberColumn("Calls", (row) => row.calls, (row) => fixed(row.calls, 0)),
    time("Before", "before"),
    time("Tuned", "after"),
    timed && numberColumn("Share of time", (row) => row.after, (row) => (row.after ? share(row) : row.shapes.some((each) => each.id !== null) ? "no winner" : "no result")),
    timed && numberColumn("Saved", (row) => row.saved, (row) =>
      row.after && (row.saved ? [duration(row.saved), element("small", {}, ` ${smallPercent(row.saved / row.before, 1)}`)] : "none")),
    total.behind.length && numberColumn("Baseline ahead by", (row) => row.lead || null,
      (row) => (row.lead ? [duration(row.lead), element("small", {}, ` ${lead(row)}`)] : null)),
    total.wrong && numberColumn("Wrong configs", (row) => row.wrong, (row) => (row.wrong ? element("span", { className: "bad" }, fixed(row.wrong, 0)) : null)),
  ];
}
