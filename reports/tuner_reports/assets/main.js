// The entry point: sets the menus and draws the page from the view, and changes the view when a menu is used.

const DATA = JSON.parse(byId("data").textContent);
for (const workload of DATA.workloads) workload.label = `${workload.name} on ${workload.device}`;

const choices = (values) => [...(values.length === 1 ? [] : [["", "All"]]), ...values.map((value) => [value, value])];
const matches = (chosen, value) => !chosen || chosen === value;
const NO_SHAPE = { shape: "", on: "", setup: "" };

// Charts are slow to draw, so a part of the page is drawn only when what it shows has changed.
const drawnFor = new Map();
function drawIfChanged(part, key, drawPart) {
  if (drawnFor.get(part) !== JSON.stringify(key)) drawPart();
  drawnFor.set(part, JSON.stringify(key));
}

function drawView() {
  const view = currentView(), absent = [];
  // Fills a menu, and returns the view's value for it, or "" if the report has no such thing.
  const menu = (id, values) => {
    const chosen = values.includes(view[id]) ? view[id] : "";
    if (view[id] && !chosen) absent.push(`${id} ${view[id]}`);
    setOptions(id, choices(unique(values)), chosen);
    return chosen;
  };
  const kernel = menu("kernel", [...DATA.studies, ...DATA.screenings].map((each) => each.kernel));
  const ofKernel = DATA.studies.filter((row) => matches(kernel, row.kernel));
  const device = menu("device", ofKernel.map((row) => row.device));
  const rows = ofKernel.filter((row) => matches(device, row.device));

  // A link to a shape that is not here must not show another shape's config.
  const study = view.shape ? studyOf(view, rows) : rows[0], label = labeller(rows);
  if (view.shape && !study) absent.push(`shape ${view.shape}${view.on ? ` on ${view.on}` : ""}`);
  if (study && view.setup && ![study.link.setup, study.setup_digest].includes(view.setup)) {
    absent.push("an earlier result of this shape (the one below is another)");
  }
  setOptions("shape", [...(study ? [] : [["", "None"]]), ...rows.map((row) => [row.id, label(row)])], study?.id);

  const screenings = DATA.screenings.filter((each) => matches(kernel, each.kernel));
  const screening = screenings.find((each) => each.label === view.screening) ?? screenings[0];
  setOptions("screening", screenings.map((each) => [each.label, each.label]), screening?.label);

  const workloads = DATA.workloads.filter((each) => matches(device, each.device) && each.shapes.some((row) => matches(kernel, row.kernel)));
  const workload = workloads.find((each) => each.label === view.workload) ?? workloads[0];
  setOptions("workload", workloads.map((each) => [each.label, each.label]), workload?.label);
  show("workload-menu", workloads.length > 1);
  if (view.workload && !DATA.workloads.some((each) => each.label === view.workload)) absent.push(`workload ${view.workload}`);
  if (view.screening && !DATA.screenings.some((each) => each.label === view.screening)) absent.push(`screening ${view.screening}`);
  // The warning is in the header, which stays in view wherever the page is scrolled to.
  if (show("absent", absent.length)) fill("absent", `The link names what this report does not have: ${absent.join("; ")}.`);

  drawIfChanged("workload", [kernel, workload?.label], () => showWorkload(workload, kernel));
  drawIfChanged("overview", [kernel, device], () => {
    const after = rows.filter((row) => !row.marks.includes("before")), shown = after.length ? after : rows;
    showChanges(DATA.changes, new Set(rows.map((row) => row.id)));
    showHeadline(shown);
    showNotes(rows, screenings);
    showSummary(shown);
    showPeak(shown);
    showCauses(shown);
  });
  drawIfChanged("study", [study?.id], () => showStudy(study));
  drawIfChanged("screening", [screening?.label], () => showScreening(screening));
  for (const id of tables.keys()) sortTable(id);
  for (const line of document.querySelectorAll("tbody tr")) line.classList.toggle("chosen", line.dataset.id === String(study?.id));
  document.title = view.shape && study ? `${nameOf(study)} on ${study.device}` : "Tuning report";
}

function scrollToStudy() {
  byId("study").style.scrollMarginTop = `${document.querySelector("header").offsetHeight}px`;
  byId("study").scrollIntoView();
}

function openShape(id) {
  const row = DATA.studies[id], view = currentView();
  if (!row) return;
  navigate({ kernel: view.kernel && row.kernel, device: view.device && row.device, ...row.link });
  scrollToStudy();
}

// Applies the Kernel or Device menu. The shape stays open if it is still listed, if need be on the other device.
function narrow(changes) {
  const view = { ...currentView(), ...changes }, ofKernel = DATA.studies.filter((row) => matches(view.kernel, row.kernel));
  const kernel = [...DATA.studies, ...DATA.screenings].some((each) => each.kernel === view.kernel) ? view.kernel : "";
  const device = ofKernel.some((row) => row.device === view.device) ? view.device : "";
  const kept = studyOf({ ...view, on: device || view.on }, ofKernel);
  navigate({ kernel, device, ...(kept?.link ?? NO_SHAPE) });
}

// A link that is followed scrolls to its shape. After Back or a reload, the browser restores the position.
function arrive() {
  drawView();
  if (!history.state?.visited && currentView().shape) scrollToStudy();
  history.replaceState({ visited: true }, "");
}

for (const id of ["kernel", "device"]) byId(id).onchange = () => narrow({ [id]: byId(id).value });
for (const id of ["workload", "screening"]) byId(id).onchange = () => navigate({ [id]: byId(id).value });
byId("shape").onchange = () => openShape(byId("shape").value);
for (const label of document.querySelectorAll("header label")) label.hidden = !DATA.studies.length;
addEventListener("popstate", arrive);
arrive();
