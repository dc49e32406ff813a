// Added to the served dashboard. It offers a reload, because redrawing by itself would lose the reader's zoom.

function watchForNewerResults(shown) {
  poll(async () => {
    const now = await callServer("status");
    const jobEnded = shown.open_jobs.some((id) => !now.open_jobs.includes(id));
    if (now.revision === shown.revision && !jobEnded) return false;
    const style = "position: fixed; z-index: 1003; right: 20px; bottom: 14px; padding: 8px 14px; border-radius: 4px; " +
      "background: #fbe9b7; box-shadow: 0 1px 6px #0005";
    const text = now.revision === shown.revision ? "A job has ended. " : "There are newer results. ";
    document.body.append(element("p", { id: "newer", role: "status", style }, text,
      element("button", { onclick: () => location.reload() }, "Reload")));
    return true;
  }, 2000);
}
