"""The served pages in headless Chromium, against a real server on loopback that has a token."""

import contextlib
import json
import runpy
import socket
import threading
import types

import pytest

from tests.reports.test_browser import CHROMIUM, pytestmark  # noqa: F401
from tests.support import ROOT, wait_until
from tuner.server.client import Client
from tuner.server.device import DeviceOptions
from tuner.server.service import Service

uvicorn = pytest.importorskip("uvicorn")
sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect

TOKEN = "open sesame"
MARKUP = "</script><img src=x onerror=alert(1)>"
# Browsers treat a host name differently from loopback, so Chromium resolves this one to the server too.
HOST = "gpu-host.test"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Runs the server in a thread of this process, whose workers start sooner than those of `tuner serve`."""
    from tuner.server.app import create_app

    folder = tmp_path_factory.mktemp("site")
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("TUNER_TOKEN", TOKEN)
        patch.setenv("GATE_FOLDER", str(folder))
        kernels = [f"{ROOT}/tests/server/gated.py:gated"]
        service = Service(str(folder / "t.db"), DeviceOptions("cpu", None), kernels)
        stack.callback(service.close)
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        app = create_app(service, TOKEN, [HOST])
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="off"))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        service.dispatcher.start()
        wait_until(lambda: server.started)
        port = listener.getsockname()[1]
        client = Client(f"http://127.0.0.1:{port}")

        def submit(*sizes):
            shapes = [{"kernel": "gated", "shape": {"n": n}, "count": 3} for n in sizes]
            return client.call("POST", "/v1/jobs", {"shapes": shapes, "exhaustive": True})["id"]

        yield types.SimpleNamespace(url=client.url, port=port, service=service, folder=folder, submit=submit)


@pytest.fixture(scope="module")
def tab(site):
    """The tests share one tab, because each new window costs seconds. It is logged in, and reaches no other host."""
    rules = f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_api.sync_playwright() as playwright:
        context = playwright.chromium.launch_persistent_context(
            site.folder / "profile",
            executable_path=CHROMIUM,
            args=[rules, "--no-proxy-server", "--disable-gpu"],
            viewport={"width": 1024, "height": 768},
            http_credentials={"username": "any", "password": TOKEN},
            base_url=site.url,
        )
        expect.set_options(timeout=60_000)
        errors, urls = [], []
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        context.on("request", lambda request: urls.append(request.url))
        yield context.pages[0], errors, urls
        expect.set_options(timeout=None)
        context.close()


@pytest.fixture
def page(tab, site):
    page, errors, urls = tab
    yield page
    for job in site.service.jobs.open():
        site.service.cancel(job.id)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert errors == []
    assert [url for url in urls if f":{site.port}/" not in url or "sesame" in url] == []


def download(page, button):
    with page.expect_download() as started:
        button.click()
    return started.value


def test_a_job_is_watched_from_submission_to_download(site, page):
    page.goto("/queue")
    expect(page.locator("#answer")).to_have_text("No job is running or queued.")
    job = site.submit(8)
    expect(page.locator("#open")).to_contain_text("2 of 4 trialsat least 1 failed trial")
    page.get_by_role("link", name=f"Job {job}").click()
    expect(page.locator("#progress")).to_contain_text("gated n=82 of 4 trials")
    assert f"1 invalid at runRuntimeError: {MARKUP}" in page.text_content("#failures")
    assert page.url == f"{site.url}/queue/{job}"

    dashboard = page.context.new_page()
    dashboard.goto(page.locator("#progress").get_by_role("link", name="gated n=8").evaluate("link => link.href"))
    text = dashboard.inner_text("main")
    assert "gated n=8" in text and "in progress" in text and "again" not in text
    assert dashboard.inner_text("#title").startswith("gated n=8 on cpu") and "does not have" not in text
    assert not dashboard.is_visible("#newer")

    (site.folder / "8").touch()
    expect(page.locator("#state")).to_have_text("done")
    assert "3 ok, 1 invalid" in page.inner_text("#results")
    assert page.locator("#results").get_by_role("link").evaluate("link => link.hash") == "#shape=gated+n%3D8&on=cpu"
    table = json.loads(download(page, page.get_by_role("button", name="table.json")).path().read_text())
    (result,) = site.service.job(job).result["results"]
    assert [(row["shape"], row["config"]["N"]) for row in table["rows"]] == [({"n": 8}, result["best"]["config"]["N"])]
    expect(page.locator("#outcome")).to_contain_text("Downloaded table.json: 1 row")

    expect(dashboard.locator("#newer")).to_contain_text("There are newer results")
    with dashboard.expect_navigation():
        dashboard.get_by_role("button", name="Reload").click()
    assert "in progress" not in dashboard.inner_text("main") and "µs" in dashboard.inner_text("#verdict")
    assert dashboard.inner_text("#ran-answer").startswith(f"job {job} on ")
    dashboard.get_by_role("link", name="Jobs").click()
    file = download(dashboard, dashboard.get_by_role("button", name="Download"))
    assert file.suggested_filename == "table.py"
    assert [row["shape"] for row in runpy.run_path(file.path())["ROWS"]] == [{"n": 8}]
    dashboard.close()


def test_a_queued_and_a_running_job_are_cancelled(site, page):
    running, queued = site.submit(9, 10), site.submit(11)
    page.goto(f"http://{HOST}:{site.port}/queue")
    expect(page.locator("#answer")).to_have_text("1 job running, 1 queued.")
    button = page.get_by_title(f"Cancel job {queued}")
    page.once("dialog", lambda dialog: dialog.dismiss())
    button.click()
    expect(page.locator("#open")).to_contain_text("shape 1 of 2, 2 of 4 trials")
    expect(button).to_be_focused()
    assert site.service.job(queued).state == "queued"

    page.on("dialog", lambda dialog: dialog.accept())
    button.click()
    expect(page.locator("#ended tbody tr").first).to_contain_text(f"Job {queued}cancelled")
    page.get_by_role("link", name=f"Job {running}").click()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#state")).to_have_text("cancelled")
    assert "2 of 4 trials" in page.inner_text("#progress") and not page.get_by_role("button", name="Download").count()
    assert site.service.job(running).state == "cancelled"


def test_a_cancelled_job_offers_the_winners_that_it_has(site, page):
    (site.folder / "21").touch()
    # The larger count is searched first. The second shape is held, so the job never reaches the other kernel.
    shapes = [{"kernel": "gated", "shape": {"n": n}, "count": count} for n, count in ((21, 9), (22, 1))]
    shapes.append({"kernel": "gemm", "shape": "16x16x16"})
    job = Client(site.url).call("POST", "/v1/jobs", {"shapes": shapes, "trials": 4})["id"]
    page.goto(f"/queue/{job}")
    expect(page.locator("#progress")).to_contain_text("gated n=222 of 4 trials")
    assert not page.get_by_role("button", name="Download").count()
    site.service.cancel(job)
    table = json.loads(download(page, page.get_by_role("button", name="table.json")).path().read_text())
    assert {row["shape"]["n"] for row in table["rows"]} & {21, 22} == {21}
    page.goto("/queue")
    file = download(page, page.get_by_title(f"Download table.py for job {job}"))
    assert {"n": 21} in [row["shape"] for row in runpy.run_path(file.path())["ROWS"]]


def test_the_list_has_pages_shows_errors_as_text_and_says_when_it_is_out_of_date(site, page):
    request = {"shapes": [{"kernel": MARKUP, "shape": {"n": MARKUP}, "count": 1}]}
    jobs = site.service.jobs
    ids = [jobs.add(str(n), MARKUP, [MARKUP], request, 99)[0].id for n in range(22)]
    jobs.finish(jobs.claim(jobs.get(ids[1])), "failed", {"error": MARKUP, "exit_status": 1})
    for job in ids[2:]:
        jobs.cancel(job)
    page.goto("/queue")
    expect(page.locator("#ended td:first-child")).to_have_text([f"Job {job}" for job in ids[:1:-1]])
    assert f"{MARKUP} n={MARKUP}" in page.inner_text("#open") and not page.locator("img").count()
    page.get_by_role("link", name="Older jobs").click()
    expect(page.locator("#ended .error")).to_have_text(MARKUP)

    page.context.set_offline(True)
    expect(page.locator("#connection")).to_contain_text("the server does not answer")
    page.context.set_offline(False)
    expect(page.locator("#connection")).to_be_hidden()
    page.get_by_role("link", name=f"Job {ids[1]}", exact=True).click()
    expect(page.locator("#error pre")).to_have_text(MARKUP)
    assert page.goto("/queue/9999").status == 404
    expect(page.locator("#connection")).to_contain_text("there is no job 9999")


@pytest.mark.parametrize("host", ["127.0.0.1", HOST])
def test_another_site_may_link_to_the_docs_but_not_export_or_cancel(site, page, host):
    url, other = f"http://{host}:{site.port}", f"http://wiki.test:{site.port}/"
    links = f"""<a href="{url}/docs">docs</a> <a href="{url}/v1/table">table</a>
        <form method="post" action="{url}/v1/jobs/1/cancel"><button>cancel</button></form>"""
    page.route(other, lambda route: route.fulfill(body=links, content_type="text/html"))
    for label, status in (("table", 403), ("cancel", 403), ("docs", 200)):
        page.goto(other)
        with page.expect_navigation() as navigation:
            page.get_by_text(label).click()
        assert navigation.value.status == status
    assert "POST /v1/jobs/{id}/cancel" in page.inner_text("main")
    assert '"quick" or "normal" or "thorough"' in page.inner_text("#Search")
