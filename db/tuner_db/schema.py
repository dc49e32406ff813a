"""The database tables. A change here needs a migration in `migrations/versions`.

The records in `records.py` and `jobs.py` explain the columns.
"""

from typing import Any, ClassVar

from sqlalchemy import JSON, Double, ForeignKey, Index, Text, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Base(DeclarativeBase):
    """The base of all tables, which maps Python types to column types."""

    type_annotation_map: ClassVar = {dict[str, Any]: JSON, list[dict[str, Any]]: JSON, float: Double, str: Text}


class SetupRow(Base):
    """A `Setup`, with what its studies share."""

    __tablename__ = "setups"
    __table_args__ = (
        UniqueConstraint(
            "kernel", "template", "device", "variant", "driver", "triton", "timing", "timer", name="setup"
        ),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    kernel: Mapped[str]
    template: Mapped[str]
    device: Mapped[str]
    variant: Mapped[str]
    driver: Mapped[str]
    triton: Mapped[str]
    timing: Mapped[str]
    timer: Mapped[str]
    key_rules: Mapped[dict[str, Any]]
    # Of the setups of one kernel and device, all but the last searched are stale.
    searched_at: Mapped[float]
    ceilings: Mapped[dict[str, Any] | None]


class StudyRow(Base):
    """One shape under one setup. `key` is the shape's canonical text."""

    __tablename__ = "studies"
    __table_args__ = (UniqueConstraint("setup_id", "key", name="study"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    setup_id: Mapped[int] = mapped_column(ForeignKey("setups.id"))
    key: Mapped[str]
    shape: Mapped[dict[str, Any]]
    work: Mapped[dict[str, Any] | None]
    race: Mapped[dict[str, Any] | None]  # Study.peer_times
    # NULL if they must be counted. Triggers on `trials` clear it.
    totals: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))


class TrialRow(Base):
    """A `Trial`. `key` is the config's canonical text."""

    __tablename__ = "trials"
    __table_args__ = (UniqueConstraint("study_id", "key", name="trial"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"))
    key: Mapped[str]
    config: Mapped[dict[str, Any]]
    status: Mapped[str]
    phase: Mapped[str]
    message: Mapped[str]
    us: Mapped[float | None]
    timeout_s: Mapped[float | None]
    compile_s: Mapped[float]
    check_s: Mapped[float]
    time_s: Mapped[float]
    facts: Mapped[dict[str, Any]]  # KernelMetadata
    finished_at: Mapped[float]


class RebenchmarkRow(Base):
    """A study's `Rebenchmark`."""

    __tablename__ = "finals"

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), primary_key=True)
    finalists: Mapped[list[dict[str, Any]]]
    default_config: Mapped[dict[str, Any]]
    seen_until: Mapped[float]
    reach: Mapped[dict[str, Any] | None]  # Rebenchmark.coverage


class ScreenedRow(Base):
    """A `Screened` config, with the `Screening` that it belongs to."""

    __tablename__ = "compile_facts"
    __table_args__ = (
        UniqueConstraint("kernel", "template", "target", "compiler", "shape_key", "config_key", name="compile_fact"),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    kernel: Mapped[str]
    template: Mapped[str]
    target: Mapped[str]
    compiler: Mapped[str]
    shape_key: Mapped[str]
    shape: Mapped[dict[str, Any]]
    config_key: Mapped[str]
    config: Mapped[dict[str, Any]]
    facts: Mapped[dict[str, Any]]  # KernelMetadata
    error: Mapped[str]


class WorkloadRow(Base):
    """A `Workload`. `key` is the canonical text of its kind, name and device."""

    __tablename__ = "workloads"

    key: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[str]
    name: Mapped[str]
    device: Mapped[str]
    calls: Mapped[list[dict[str, Any]]]
    searched_at: Mapped[float]


class JobRow(Base):
    """A `Job` in the server's queue."""

    __tablename__ = "jobs"
    __table_args__ = (
        UniqueConstraint("open_key", name="open_job"),
        Index("jobs_by_key", "key"),
        Index("jobs_by_state", "state"),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    key: Mapped[str]
    # Equals `key` while the job is open, and is NULL afterwards. Being unique, it stops duplicate open jobs.
    open_key: Mapped[str | None]
    device: Mapped[str]
    kernels: Mapped[list[str]] = mapped_column(JSON)
    request: Mapped[dict[str, Any]]
    state: Mapped[str]
    turn: Mapped[int]  # Job.attempt
    beats: Mapped[int]  # Job.heartbeats
    spent_s: Mapped[float]
    submitted_at: Mapped[float]
    started_at: Mapped[float | None]
    ended_at: Mapped[float | None]
    news: Mapped[dict[str, Any]]  # Job.updates
    ending: Mapped[dict[str, Any]]  # Job.result
