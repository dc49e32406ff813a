"""What a server refuses: files and free text, other hosts and origins, and wrong tokens."""

import dataclasses
import json
import sys

import pytest

from tests.support import tuner
from tests.tuner import faulty
from tuner.backends import typical_card
from tuner.errors import BadInput
from tuner.server import protocol, validation
from tuner.workloads import shapes
from tuner_kernels.registry import TEMPLATES


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_full_shape_from_a_client_is_taken_as_it_is(template):
    full = shapes.complete(template, template.example)
    assert validation.parse_shape(template, json.loads(json.dumps(full))) == full


def test_no_shape_names_a_file_or_holds_free_text(tmp_path):
    (file := tmp_path / "lengths.json").write_text("[3, 4]")
    for given in (f"h=2,d=32,lengths={file}", f"h=2 d=32 LENGTHS = {file}", {"h": 2, "d": 32, "Lengths": str(file)}):
        with pytest.raises(BadInput, match="no file or free text for lengths"):
            validation.parse_shape(TEMPLATES["attn-varlen"], given)
    with pytest.raises(BadInput, match="choices"):
        validation.parse_shape(faulty.sound, "n=16,k=16,type=float32")
    shown = dataclasses.replace(faulty.sound, example={"type": "float32"})
    assert validation.parse_shape(shown, "n=16,k=16,type=float32")["type"] == "float32"


def test_a_knob_takes_new_numbers_but_no_new_text():
    card = typical_card("cuda:90")
    validation.check_settings(faulty.sound, {}, card, {"splits": ["2"], "FAULT": ["None"]})
    with pytest.raises(BadInput, match="no new text for knob FAULT"):
        validation.check_settings(faulty.sound, {}, card, {"fault": ["raises"]})


@pytest.fixture
def guarded():
    pytest.importorskip("fastapi")
    from starlette.responses import Response
    from starlette.testclient import TestClient

    from tuner.server.security import RequestGuard

    return TestClient(RequestGuard(Response("in"), "secret", ["Tuner.test"]), base_url="http://localhost:8765")


RIGHT = {"Authorization": "Bearer secret"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (RIGHT, 200),
        ({"Authorization": "Basic YW55OnNlY3JldA=="}, 200),
        (RIGHT | {"Host": "tuner.test", "Origin": "https://tuner.test", "Sec-Fetch-Site": "same-origin"}, 200),
        (RIGHT | {"Host": "[::1]:8765"}, 200),
        ({}, 401),
        ({"Authorization": "Bearer secre"}, 401),
        ({"Authorization": "Basic ="}, 401),
        (RIGHT | {"Host": "other.test"}, 403),
        (RIGHT | {"Origin": "http://localhost:9"}, 403),
        (RIGHT | {"Origin": "null"}, 403),
        (RIGHT | {"Sec-Fetch-Site": "cross-site"}, 403),
    ],
)
def test_the_guard_checks_the_token_host_and_origin(guarded, headers, status):
    assert guarded.get("/", headers=headers).status_code == status


LINK = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "document"}
# All that a browser tells a host other than loopback, over plain HTTP.
PLAIN_LINK = {"Referer": "http://localhost:87650/"}


@pytest.mark.parametrize("link", [LINK, LINK | {"Sec-Fetch-Site": "same-site"}, PLAIN_LINK])
def test_another_site_may_link_to_a_page_and_do_nothing_else(guarded, link):
    for path in ("/", "/queue", "/queue/7", "/queue?before=7", "/docs", "/v1/jobs/7"):
        assert guarded.get(path, headers=RIGHT | link).status_code == 200
        assert guarded.get(path, headers=link).status_code == 401
    for path in ("/v1/table", "/v1/%74able", "/v1/best?kernel=gemm&shape=8x8x8", "/status"):
        assert guarded.get(path, headers=RIGHT | link).status_code == 403
    for path in ("/v1/jobs", "/v1/jobs/7/cancel", "/v1/table"):
        assert guarded.post(path, headers=RIGHT | link).status_code == 403
        assert guarded.post(path, headers=RIGHT | {"Referer": "http://localhost:8765/queue"}).status_code == 200


@pytest.mark.parametrize("header", [{"Sec-Fetch-Dest": "iframe"}, {"Sec-Purpose": "prefetch"}])
def test_another_site_may_not_load_a_page_unasked(guarded, header):
    assert guarded.get("/", headers=RIGHT | LINK | header).status_code == 403


def test_a_body_is_json_of_a_limited_size(guarded):
    assert guarded.post("/", content="{}", headers=RIGHT | {"Content-Type": "text/plain"}).status_code == 415
    assert guarded.post("/", json="x" * protocol.MAX_BODY_BYTES, headers=RIGHT).status_code == 413


def test_only_loopback_is_served_without_a_token(monkeypatch, tmp_path):
    monkeypatch.delenv("TUNER_TOKEN", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = tuner("serve", "--host", "0.0.0.0", "--db", tmp_path / "t.db")
    assert result.exit_code == 2 and "needs a token" in result.stderr
    result = tuner("serve", "--db", tmp_path / "t.db")
    assert result.exit_code == 2 and "triton-tuner[serve]" in result.stderr
