import json
import os
import subprocess
import sys
import uuid

import pytest

from tests.support import ROOT, processes_with, wait_until
from tuner.benchmark.ray_actor import DeviceActor, TemplateBundle
from tuner.errors import BadInput
from tuner_db import Store

TEMPLATE = """
import torch
from tuner_kernels import Template

def launch(config, x):
    from ray_helpers.log import note

    note(len(x), config["N"])
    return x + 1

travelling = Template(
    name="travelling", shape={"n": int}, space={"N": range(8)}, default={"N": 0},
    inputs=lambda shape, device: (torch.rand(shape["n"], device=device),), launch=launch, reference=lambda x: x + 1,
)
"""
# The head waits for the other node to be under way, and that one hangs on its fourth config.
HELPER = """
import os, pathlib, time

seen = set()

def note(n, config):
    home, node = pathlib.Path.home(), os.environ["NODE"]
    with (home / "launches").open("a") as log:
        print(node, n, config, __file__, file=log)
    seen.add(config)
    if node == "doomed" and len(seen) == 4:
        (home / "hanging").touch()
        time.sleep(600)
    while node == "head" and not (home / "hanging").exists():
        time.sleep(0.1)
"""


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("ray_helpers", "ray_helpers.log"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    (tmp_path / "own" / "ray_helpers").mkdir(parents=True)
    files = {"kernel.py": TEMPLATE, "ray_helpers/__init__.py": "", "ray_helpers/log.py": HELPER, "private.py": ""}
    for name, text in files.items():
        (tmp_path / "own" / name).write_text(text)
    return f"{tmp_path}/own/kernel.py:travelling"


def test_a_template_travels_with_what_it_imports_and_nothing_else(spec):
    assert TemplateBundle.pack(spec).sources.keys() == {"kernel.py", "ray_helpers/__init__.py", "ray_helpers/log.py"}


@pytest.mark.service
def test_a_lost_node_costs_only_its_trial_in_flight(spec, tmp_path):
    isolate, marker = ["unshare", "--map-root-user", "--net"], uuid.uuid4().hex
    isolated = subprocess.run(" ".join([*isolate, "true"]), shell=True, capture_output=True).returncode == 0
    command = [sys.executable, "-m", "tests.tuner.ray_cluster", tmp_path, "isolated" if isolated else "shared"]
    command += ["--kernel", spec, "--shape", "n=1", "--shape", "n=2", "--db", tmp_path / "t.db", "--timeout", "300"]
    command, environment = [*isolate * isolated, *command, "--json"], os.environ | {"MARKER": marker}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    assert [(each["measured"], each["trials"]["ok"]) for each in json.loads(done.stdout)["results"]] == [(8, 8)] * 2
    with Store(str(tmp_path / "t.db")) as store:
        studies = store.studies()
    assert all(sorted(trial.config["N"] for trial in study.trials) == [*range(8)] and study.best for study in studies)
    launches = [line.split() for line in (tmp_path / "launches").read_text().splitlines()]
    assert not any(path.startswith(str(tmp_path / "own")) for *_, path in launches)
    lost = [(n, config) for node, n, config, _ in launches if node == "doomed"]
    assert len(set(lost)) == 4
    resumed = [(n, config) for node, n, config, _ in launches if (node, n) == ("head", lost[0][0])]
    # The head's first five configs of that shape are the one in flight and the four untried. The re-benchmark follows.
    assert resumed[0] == lost[-1]
    assert {*list(dict.fromkeys(resumed))[:5]} & {*lost} == {lost[-1]}
    wait_until(lambda: not processes_with(marker))


def test_an_actor_opens_its_device_with_the_searchs_timer():
    with pytest.raises(BadInput, match="--timer events needs a GPU"):
        DeviceActor(TemplateBundle.pack("gemm"), "cpu", "events", 60, 1, 1.0).describe()
