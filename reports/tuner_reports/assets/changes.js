// The section that compares two sets of results.

const VERDICT_WORDS = { same: "the same" };
const REGRESSIONS = ["failed", "slower"];

// Shows the shapes that have a selected study on either side.
function showChanges(changes, selected) {
  if (!show("changed", changes)) return;
  const rows = changes.rows.filter((row) => row.studies.some((id) => selected.has(id))).map((row) => ({ ...row, id: row.studies[1] ?? row.studies[0] }));
  const styled = (verdict, text) => element("span", { className: REGRESSIONS.includes(verdict) ? "bad" : "" }, text);
  // The rows come in the order of their verdicts.
  const counts = [...Map.groupBy(rows, (row) => row.verdict)].map(([verdict, group], index) =>
    [index ? ", " : "", styled(verdict, `${fixed(group.length, 0)} ${VERDICT_WORDS[verdict] ?? verdict}`)]);
  const devices = unique(rows.map((row) => row.device)), named = `${changes.before} to ${changes.after}`;
  fill("changed-answer", `From ${named}${devices.length === 1 && devices[0] !== named ? ` (${devices[0]})` : ""}: `,
    rows.length ? counts : "no shapes", ".", rows.some((row) => !row.studies.includes(null)) ? null : " No shape is on both sides.");
  const time = (head, side, index) => numberColumn(head, (row) => row[side]?.[0], (row) =>
    row.studies[index] === null ? null : studyLink(DATA.studies[row.studies[index]], withInterval(row[side]) ?? "no winner"));
  const signed = (change) => `${change > 0 ? "+" : ""}${fixed(100 * change, 1)}%`;
  table("changes", [
    { head: "Verdict", key: (row) => row.verdict, cell: (row) => styled(row.verdict, row.verdict), style: "short" },
    { head: "Kernel and shape", key: nameOf, cell: (row) => [studyLink(DATA.studies[row.id], breakable(nameOf(row))), marks(row)], style: "name" },
    deviceColumn(rows),
    time("Before (µs)", "before", 0),
    time("After (µs)", "after", 1),
    numberColumn("Time", (row) => row.change, (row) => (row.change === null ? null : signed(row.change))),
    { head: "Changed knobs", key: (row) => row.knobs, cell: (row) => row.knobs },
  ], rows);
  fill("changes-count", scrollHint("changes", rows.length));
}
