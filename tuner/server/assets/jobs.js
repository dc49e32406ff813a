// What the list of jobs and a job's own page share: a job's text, its buttons, and redrawing.

const POLL_MS = 1000;

const isOpen = (job) => job.state === "queued" || job.state === "running";
const isInterpreted = (job) => job.results?.some((result) => result.timing === "interpreter") ?? job.device === "cpu";
const keyValues = (values) => Object.entries(values).map(([name, value]) => `${name}=${value}`).join(",");
const shapeName = (entry) => `${entry.kernel} ${keyValues(entry.shape)}`;
const stateOf = (job) => element("span", { className: job.state === "failed" ? "bad" : "" }, job.state);
const dateOf = (unixTime) => new Date(1000 * unixTime).toLocaleString("en", { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });
const trialCount = (shape) => (shape.total === null ? "starting" : `${shape.done} of ${plural(shape.total, "trial")}`);
const progressBar = (shape) => element("progress", shape.total ? { max: shape.total, value: shape.done } : {});

// Returns a job, with the kernels that its Download exports as `downloadable`. There are none until it ends with a winner.
async function fetchJob(id) {
  const job = await callServer(`v1/jobs/${id}`);
  if (job.results) return { ...job, downloadable: job.results.some((result) => result.best) ? job.kernels : [] };
  // A job that was cancelled, or stopped by an error, has no results. The shapes that it finished are stored all the same.
  const downloadable = [];
  for (const kernel of isOpen(job) ? [] : job.kernels) {
    if (await hasStoredWinner(job, kernel)) downloadable.push(kernel);
  }
  return { ...job, downloadable };
}

async function hasStoredWinner(job, kernel) {
  for (const { label, done, best_us } of job.progress) {
    if (!label.startsWith(`${kernel} `) || (done && best_us === null)) continue;
    // A label cuts short only the values that describe test inputs, and a lookup ignores those.
    const shape = label.slice(kernel.length + 1).split(",").filter((part) => !part.endsWith("...")).join(",");
    try {
      await callServer(`v1/best?${new URLSearchParams({ kernel, shape, device: job.device })}`);
      return true;
    } catch (error) {
      // 404 means that it has no winner, and 400 that this server does not offer the kernel.
      if (![400, 404].includes(error.status)) throw error;
    }
  }
  return false;
}

function durationOf(job) {
  if (!job.started_at) return null;
  // The browser's clock may be behind the server's.
  const seconds = Math.max(0, Math.round((job.ended_at ?? Date.now() / 1000) - job.started_at)), minutes = Math.floor(seconds / 60);
  const length = seconds < 60 ? `${seconds} s` : minutes < 60 ? `${minutes} min ${seconds % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return job.ended_at ? `ran for ${length}` : `started ${length} ago`;
}

// Returns the URL of the dashboard with the job's device selected, and its kernel if it has only one.
function dashboardUrl(job) {
  const kernel = job.kernels.length === 1 ? { kernel: job.kernels[0] } : {};
  return `./#${new URLSearchParams({ ...kernel, device: job.device })}`;
}

// Returns a table that is not sortable. A column has a `head`, a `cell(row)`, and optionally a `width` and a `style`.
function plainTable(id, columns, rows) {
  const heads = columns.map(({ head, width, style = "" }) => element("th", { className: style, style: width ? `width: ${width}px` : "" }, head));
  const lines = rows.map((row) => element("tr", {}, columns.map(({ cell, style = "" }) => element("td", { className: style }, cell(row)))));
  return element("table", { id }, element("thead", {}, element("tr", {}, heads)), element("tbody", {}, lines));
}

// Redraws the page, but keeps the nodes that have not changed, so that the focus, a selection and a click in progress survive.
function redraw(...children) {
  const patch = (shown, wanted) => {
    const old = [...shown.childNodes], fresh = [...wanted.childNodes];
    fresh.forEach((node, index) => {
      if (!old[index]) shown.append(node);
      else if (node.cloneNode().isEqualNode(old[index].cloneNode())) patch(old[index], node);
      else old[index].replaceWith(node);
    });
    old.slice(fresh.length).forEach((node) => node.remove());
  };
  patch(byId("content"), element("div", {}, children));
}

function showConnectionError(error) {
  if (!show("connection", error)) return;
  fill("connection", isPermanent(error) ? `Error: ${error.message}.` : `This page is out of date: ${error.message}. Trying again.`);
}

function showOutcome(headline, lines = []) {
  const close = element("button", { onclick: () => show("outcome", false) }, "Close");
  fill("outcome", element("p", {}, headline, " ", close), lines.map((line) => element("p", { className: "hint" }, line)));
  show("outcome", true);
}

// Returns a button that runs `action`. Its title names the job, so `redraw` never keeps it for another job.
function actionButton(label, title, action) {
  const button = element("button", { title }, label);
  let busy = false;
  button.onclick = async () => {
    if (busy) return;
    busy = true;
    await action().catch((error) => showOutcome(element("span", { className: "bad" }, `${title} failed: ${error.message}`), error.notes));
    busy = false;
  };
  return button;
}

const cancelButton = (job) => actionButton("Cancel", `Cancel job ${job.id}`, async () => {
  if (!confirm(`Cancel job ${job.id}? Others may be waiting for it. Its finished trials stay stored.`)) return;
  const { state } = await callServer(`v1/jobs/${job.id}/cancel`, {});
  showOutcome(state === "cancelled" ? `Cancelled job ${job.id}.` : `Job ${job.id} had already ended.`);
});

const downloadButton = (job, format, label) => actionButton(label, `Download table.${format} for job ${job.id}`, async () => {
  const name = `table.${format}`;
  showOutcome(`Building ${name}…`);
  // Checking the rows on the device would have to wait for the running job.
  const request = { format, kernel: job.downloadable, device: "none", allow_interpreter: isInterpreted(job) };
  const { table, rows, unchecked, remarks, notes } = await callServer("v1/table", request);
  const href = URL.createObjectURL(new Blob([table]));
  element("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
  const check = [`Not checked on nearby shapes: ${plural(unchecked, "row")}. `, code("tuner export --server URL"), " checks them on a GPU."];
  showOutcome(`Downloaded ${name}: ${plural(rows, "row")}, from all current results of ${job.downloadable.join(", ")}.`,
    [...(unchecked ? [check] : []), ...remarks, ...notes]);
});
