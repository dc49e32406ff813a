// The list of jobs: those that are running or queued, and a page of those that have ended.

const PAGE_SIZE = 20, MAX_LISTED = 1000;
const BEFORE = new URLSearchParams(location.search).get("before");
const fetched = new Map();

// Returns the whole job for an entry of the list. Only a running job changes without changing its state.
async function wholeJob({ id, state }) {
  if (state === "running" || fetched.get(id)?.state !== state) fetched.set(id, await fetchJob(id));
  return fetched.get(id);
}

async function listJobs(query) {
  const { jobs } = await callServer(`v1/jobs?${new URLSearchParams(query)}`);
  return jobs;
}

function workOf(job) {
  const first = job.progress[0]?.label ?? shapeName(job.shapes[0]), more = job.shapes.length - 1;
  return [
    element("p", { className: "clamped", title: first }, breakable(first)),
    element("small", {}, more ? `and ${plural(more, "more shape")}, ` : null, `on ${job.device}`),
  ];
}

function progressOf(job) {
  const trials = job.results && sum(job.results.flatMap((result) => Object.values(result.trials)));
  const failed = job.results ? trials - sum(job.results.map((result) => result.trials.ok)) : sum(job.failures.map((failure) => failure.count));
  // Until a job has results, only the commonest causes of failure are known.
  const problems = [
    failed && `${job.results ? "" : "at least "}${plural(failed, "failed trial")}`,
    job.notes.length && plural(job.notes.length, "warning"),
  ].filter(Boolean);
  const line = (...parts) => [element("p", { className: "clamped" }, parts), element("small", {}, problems.join(", "))];
  if (job.error) return line(element("span", { className: "error", title: job.error }, job.error));
  if (job.results) return line(plural(trials, "trial"));
  const shape = job.progress.at(-1), place = job.shapes.length > 1 ? `shape ${job.progress.length} of ${job.shapes.length}, ` : null;
  if (!shape) return line(job.state === "running" ? "starting" : null);
  return job.state === "running" ? line(progressBar(shape), place, trialCount(shape)) : line("stopped at ", place, trialCount(shape));
}

const actionsOf = (job) => (isOpen(job) ? cancelButton(job) : job.downloadable.length ? downloadButton(job, "py", "Download") : null);

const COLUMNS = [
  { head: "Job", width: 76, cell: (job) => element("a", { href: `queue/${job.id}` }, `Job ${job.id}`) },
  { head: "State", width: 86, cell: stateOf },
  { head: "Shapes", cell: workOf },
  { head: "Progress", width: 230, cell: progressOf },
  { head: "Submitted", width: 160, cell: (job) => [element("p", {}, dateOf(job.submitted_at)), element("small", {}, durationOf(job))] },
  { head: "Results", width: 72, cell: (job) => (job.progress.length ? element("a", { href: dashboardUrl(job) }, "View") : null) },
  { head: "Action", width: 86, cell: actionsOf },
];

async function showQueue() {
  // In the order that a job passes through them, so that a job which changes state meanwhile is not missed.
  const queued = await listJobs({ state: "queued", limit: MAX_LISTED });
  const running = await listJobs({ state: "running", limit: MAX_LISTED });
  const limit = Math.min(queued.length + running.length + PAGE_SIZE + 1, MAX_LISTED);
  const newest = await listJobs({ limit, ...(BEFORE ? { before: BEFORE } : {}) });
  const listed = new Map([...queued, ...running, ...newest].map((job) => [job.id, job]));
  const jobs = (await Promise.all([...listed.values()].map(wholeJob))).sort((a, b) => a.id - b.id);

  const [nowRunning, waiting] = ["running", "queued"].map((state) => jobs.filter((job) => job.state === state));
  const open = [...nowRunning, ...waiting], ended = jobs.filter((job) => !isOpen(job)).reverse();
  const older = ended.length > PAGE_SIZE ? element("a", { href: `queue?before=${ended[PAGE_SIZE - 1].id}` }, "Older jobs") : null;
  redraw(
    element("p", { id: "answer" }, open.length ? `${plural(nowRunning.length, "job")} running, ${waiting.length} queued.` : "No job is running or queued."),
    element("section", {}, open.length ? plainTable("open", COLUMNS, open)
      : element("p", {}, "Submit one with ", code(`tuner search --server ${new URL(".", location).href.slice(0, -1)} --kernel NAME --shape SHAPE`))),
    ended.length ? [element("h2", {}, "Ended"), plainTable("ended", COLUMNS, ended.slice(0, PAGE_SIZE))] : null,
    element("p", { className: "actions" }, BEFORE ? element("a", { href: "queue" }, "Newest jobs") : null, older),
  );
}

poll(showQueue, POLL_MS, showConnectionError);
