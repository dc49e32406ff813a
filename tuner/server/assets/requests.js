// Requests to the server. If it has a token, the browser adds the login that it asked for when the page was opened.

const REQUEST_TIMEOUT_MS = 30_000;

// Returns a route's JSON, or throws an Error with the server's message. A request with a body is a POST.
async function callServer(path, body) {
  const options = body
    ? { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) }
    : { cache: "no-store", signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) };
  const response = await fetch(path, options).catch(() => {
    throw new Error("the server does not answer");
  });
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  const message = answer?.error ?? `the server gave status ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status, notes: answer?.notes });
}

// Calls `update` repeatedly while the tab is visible, until it returns true. `onError` gets each error, or null after a success.
async function poll(update, intervalMs, onError = () => {}) {
  for (let first = true; ; first = false) {
    try {
      if (first || !document.hidden) {
        const finished = await update();
        onError(null);
        if (finished) return;
      }
    } catch (error) {
      onError(error);
      if (isPermanent(error)) return;
    }
    await new Promise((resolve) => setTimeout(resolve, intervalMs));
  }
}

// Repeating a request that got a 401 would bring the login prompt back each time.
const isPermanent = (error) => error.status === 401 || error.status === 404;
