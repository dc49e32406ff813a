import re
import shlex

import click
import pytest

from tests.support import ROOT, tuner
from tuner.cli import main

PATHS = [[name] for name in main.commands] + [["db", name] for name in main.commands["db"].commands]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def parse(line):
    """Checks a command line's options and arguments without running it, and returns the command's names."""
    command, names, (_, *words) = main, [], shlex.split(line)
    while isinstance(command, click.Group):
        names.append(words.pop(0))
        command = command.commands[names[-1]]
    command.make_context(names[-1], words)
    return names


@pytest.mark.parametrize("group", [[], ["db"]])
def test_each_command_is_listed_with_its_whole_description(group):
    text = " ".join(tuner(*group, "--help").stdout.split())
    for name, command in (main.commands[group[0]] if group else main).commands.items():
        assert f" {name} {command.help.splitlines()[0]}" in text


def test_commands_are_listed_in_the_order_of_use():
    listed = re.findall(r"^  ([a-z]+)  ", tuner("--help").stdout, re.MULTILINE)
    usual = ["doctor", "tune", "pin", "search", "best", "export", "report", "verify"]
    assert [name for name in listed if name in usual] == usual


@pytest.mark.parametrize("path", PATHS, ids=" ".join)
def test_each_commands_help_has_examples_that_parse(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table.json").touch()
    _, examples = re.split(r"\nExamples?:\n", tuner(*path, "--help").stdout)
    assert {tuple(parse(line)[: len(path)]) for line in examples.splitlines()} == {tuple(path)}


def test_the_commands_of_the_ci_recipes_parse():
    scripts = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/ci.md").read_text(), re.DOTALL))
    names = {parse(line)[0] for line in re.findall(r"tuner [^)>\n]+", scripts)}
    assert names == {"screen", "search", "report", "export", "verify"}


def test_help_offers_a_server_only_where_one_can_be_used():
    assert [path for path in PATHS if "--server URL" in tuner(*path, "--help").stdout] == [["search"], ["export"]]


def test_the_commands_in_the_docs_parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "table.json").touch()
    scripts = "".join(
        script for page in PAGES for script in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    )
    lines = re.findall(r"(?:^|&& )(tuner [^)>&#\n]+)", scripts.replace("\\\n", " "), re.MULTILINE)
    assert {parse(line)[0] for line in lines} >= {"tune", "pin", "screen", "search", "report", "verify", "serve", "db"}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_links_in_the_docs_lead_to_a_file_and_a_heading():
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([\w./-]*)(?:#([^)]+))?\)", prose(page))]
    assert len(links) > 100
    for page, name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {name}#{anchor}"
