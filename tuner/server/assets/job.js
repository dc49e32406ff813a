// One job's page: its state, buttons, errors, and each shape's progress or result.

const JOB_ID = JSON.parse(byId("data").textContent);

const timeColumn = (head, us) => ({ head, width: 110, style: "number", cell: (row) => (us(row) ? micros(us(row)) : null) });

// Links to a shape in the dashboard. A label that cuts a long value short does not identify its shape there.
const shapeLink = (label, device) =>
  label.includes("...") ? breakable(label) : element("a", { href: `./#${new URLSearchParams({ shape: label, on: device })}` }, breakable(label));

function progressTable(job) {
  const trials = (shape) => [job.state === "running" ? progressBar(shape) : null, trialCount(shape)];
  return plainTable("progress", [
    { head: "Kernel and shape", cell: (shape) => shapeLink(shape.label, job.device) },
    { head: "Progress", width: 260, cell: trials },
    { ...timeColumn("Best so far (µs)", (shape) => shape.best_us), width: 140 },
  ], job.progress);
}

function resultsTable(job) {
  const tally = (result) => Object.entries(result.trials).filter(([, count]) => count).map(([status, count]) => `${count} ${status}`);
  const name = ({ label, kernel, shape, sample, device }) =>
    label ? shapeLink(label, device) : breakable(shapeName({ kernel, shape: { ...shape, ...sample } }));
  return plainTable("results", [
    { head: "Kernel and shape", cell: name },
    { head: "Best config", cell: (result) => (result.best ? breakable(keyValues(result.best.config)) : element("span", { className: "bad" }, "no correct config")) },
    { head: "Trials", width: 130, cell: (result) => tally(result).join(", ") },
    timeColumn("Default (µs)", (result) => result.default.us),
    timeColumn("Best (µs)", (result) => result.best?.us),
  ], job.results.map((result, index) => ({ ...result, label: job.labels[index] })));
}

const failuresTable = (job) => plainTable("causes", [
  { head: "Kernel and shape", width: 240, cell: (failure) => shapeLink(failure.label, job.device) },
  { head: "Trials", width: 170, cell: (failure) => `${failure.count} ${failure.status} at ${failure.phase}` },
  { head: "Cause", cell: (failure) => [element("p", {}, failure.message), element("small", {}, "Such as ", breakable(failure.config))] },
], job.failures);

function stateNote(job) {
  if (job.state === "queued") return "It starts once the earlier jobs for its device have ended.";
  if (job.state === "cancelled") return "Its finished trials are stored. Submit the same search again to resume it.";
  return job.state === "running" ? `${job.progress.length} of ${plural(job.shapes.length, "shape")} begun.` : null;
}

async function showJob() {
  const job = await fetchJob(JOB_ID);
  const section = (id, title, shown, body) => element("section", { id }, shown ? [element("h2", {}, title), body()] : null);
  const requested = job.shapes.map(shapeName).join("\n");
  document.title = `Job ${job.id}: ${job.state}`;
  redraw(
    element("p", { id: "answer" }, element("b", { id: "state" }, stateOf(job)), `: ${job.kernels.join(", ")} on ${job.device}`),
    element("p", {}, `Submitted ${dateOf(job.submitted_at)}. `, job.started_at && `It ${durationOf(job)}. `, stateNote(job)),
    element("div", { className: "actions" },
      isOpen(job) ? cancelButton(job) : null,
      job.downloadable.length ? ["py", "json"].map((format) => downloadButton(job, format, `Download table.${format}`)) : null,
      job.progress.length ? element("a", { href: dashboardUrl(job) }, "View in the dashboard") : null),
    section("error", "Error", job.error, () => element("pre", {}, job.error)),
    section("warnings", "Warnings", job.notes.length, () => job.notes.map((note) => element("pre", {}, note))),
    section("shapes", job.results ? "Results" : "Progress", job.results ?? job.progress.length, () => [
      job.results ? resultsTable(job) : progressTable(job),
      isInterpreted(job) ? element("p", { className: "hint" }, "Times from Triton's interpreter say nothing about a GPU.") : null,
    ]),
    section("failures", "Commonest causes of failed trials", job.failures.length, () => failuresTable(job)),
    section("requested", "Requested shapes", !job.results, () => element("pre", { className: "scroll" }, requested)),
  );
  return !isOpen(job);
}

poll(showJob, POLL_MS, showConnectionError);
