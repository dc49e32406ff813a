"""`tuner report`: reads the results, and those to compare them with, and renders them."""

import contextlib
import dataclasses
import os

from tuner.errors import BadInput, unknown_name
from tuner_db import Store, StoreError, Study, StudySummary, redact_url
from tuner_reports import Comparison, Served, render, tabulate

# Each of a server's jobs can add one.
_MAX_WORKLOADS = 100


def render_report(
    db: str, form: str, before: str | None = None, after: str | None = None, served: Served | None = None
) -> str:
    """Return the report as html, csv, md or json. `before` and `after` name a device, a Triton version or a database.

    `served` is what a server adds to the html page.
    """
    with _Databases() as databases:
        shown = _database_to_show(db, before, after)
        studies = databases.summaries(shown, counted=form != "html" or bool(before))
        comparison = _comparison(databases, db, studies, before, after) if before else None
        if form != "html":
            return tabulate(studies, form, comparison)
        store = databases.store(shown)
        if comparison:
            return render(studies, (), comparison, databases.study, served)
        return render(studies, store.screenings(), None, databases.study, served, store.workloads(_MAX_WORKLOADS))


def read_comparison(db: str, before: str, after: str | None = None) -> Comparison:
    """Return the comparison that `render_report` shows for these arguments, with every trial of each study."""
    with _Databases() as databases:
        found = _comparison(databases, db, databases.summaries(_database_to_show(db, before, after)), before, after)
        old, new = (list(map(databases.study, side)) for side in (found.before, found.after))
        return dataclasses.replace(found, before=old, after=new)


class _Databases(contextlib.ExitStack):
    """Keeps a report's databases open, so that each summary's trials can be read from the one that it came from."""

    def __init__(self) -> None:
        super().__init__()
        self._stores: dict[str, Store] = {}
        # By the summary's identity as an object. It is kept, so that no other object can get that identity.
        self._origins: dict[int, tuple[Store, StudySummary]] = {}

    def store(self, location: str) -> Store:
        if location not in self._stores:
            self._stores[location] = self.enter_context(Store(location))
        return self._stores[location]

    def summaries(self, location: str, counted: bool = True) -> list[StudySummary]:
        found = (store := self.store(location)).summaries(counted=counted)
        self._origins |= {id(study): (store, study) for study in found}
        return found

    def study(self, summary: StudySummary) -> Study:
        return self._origins[id(summary)][0].study(summary.id)


def _database_to_show(db: str, before: str | None, after: str | None) -> str:
    """Return `after` if it is a database, unless `before` is a device or a version to look up in `db`."""
    if before and after and _is_database(after) and (_is_database(before) or not _exists(db)):
        return _existing(after)
    return db


def _comparison(
    databases: _Databases, db: str, studies: list[StudySummary], before: str, after: str | None
) -> Comparison:
    old = _studies_named(databases, studies, before)
    if after:
        return Comparison(redact_url(before), old, redact_url(after), _studies_named(databases, studies, after))
    taken = set(map(id, old))
    if not (rest := [study for study in studies if not study.stale and id(study) not in taken]):
        raise BadInput(
            f"{redact_url(db)} has no other current results to compare {redact_url(before)} with: "
            "name a second thing after it"
        )
    return Comparison(
        redact_url(before), old, "the other current results" if taken & set(map(id, studies)) else "this database", rest
    )


def _is_database(name: str) -> bool:
    return _exists(name) or name.lower().endswith(".db")


def _exists(name: str) -> bool:
    return "://" in name or os.path.isfile(os.path.expanduser(name))


def _existing(name: str) -> str:
    """Return a database that --compare names. If it is absent, `Store`'s own error would advise --db."""
    if not _exists(name):
        raise StoreError(f"there is no database at {name}: give --compare one that `tuner search` wrote")
    return name


def _studies_named(databases: _Databases, studies: list[StudySummary], name: str) -> list[StudySummary]:
    wanted = name.lower()
    if found := [study for study in studies if study.setup.device.lower() == wanted and not study.stale]:
        return found
    if found := [study for study in studies if f"{study.setup.triton.lower()}.".startswith(f"{wanted}.")]:
        return found
    if not _is_database(name):
        known = [study.setup.device for study in studies] + [study.setup.triton for study in studies]
        raise unknown_name("device, Triton version or database", redact_url(name), known)
    return [study for study in databases.summaries(_existing(name)) if not study.stale]
