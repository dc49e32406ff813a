// The entry point: connects the kernel, device and shape menus, and redraws the page when they change.

const DATA = JSON.parse(byId("data").textContent);

const isChosen = (id, value) => !byId(id).value || byId(id).value === value;
const choices = (values) => [...(values.length === 1 ? [] : [["", "All"]]), ...values.map((value) => [value, value])];

function refresh() {
  const ofKernel = DATA.studies.filter((row) => isChosen("kernel", row.kernel));
  setOptions("device", choices(unique(ofKernel.map((row) => row.device))));
  const rows = ofKernel.filter((row) => isChosen("device", row.device));
  const label = labeller(rows);
  setOptions("shape", rows.map((row) => [row.id, label(row)]));
  const screenings = DATA.screenings.filter((each) => isChosen("kernel", each.kernel));
  setOptions("screening", screenings.map((each) => [DATA.screenings.indexOf(each), each.label]));

  showHeadline(rows, screenings);
  showChanges(DATA.changes, DATA.changes?.rows.filter((row) => isChosen("kernel", row.kernel)));
  showSummary(rows);
  showPeak(rows);
  showCauses(rows);
  showStudy(DATA.studies[byId("shape").value]);
  showScreening(DATA.screenings[byId("screening").value]);
}

function openShape(id) {
  if (!DATA.studies[id]) return;
  byId("shape").value = id;
  for (const line of document.querySelectorAll("#summary tbody tr")) line.classList.toggle("chosen", line.dataset.id === String(id));
  showStudy(DATA.studies[id]);
  byId("study").scrollIntoView();
}

// A device menu with one entry has no "All". Clear it, or that device would stay selected for the next kernel.
function changeKernel() {
  if (byId("device").options.length === 1) fill("device");
  refresh();
}

setOptions("kernel", choices(unique([...DATA.studies, ...DATA.screenings, ...(DATA.changes?.rows ?? [])].map((each) => each.kernel))));
byId("kernel").onchange = changeKernel;
byId("device").onchange = refresh;
byId("shape").onchange = () => openShape(byId("shape").value);
byId("screening").onchange = () => showScreening(DATA.screenings[byId("screening").value]);
for (const label of document.querySelectorAll("header label")) label.hidden = !DATA.studies.length;
refresh();
