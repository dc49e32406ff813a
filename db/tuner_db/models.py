"""The schema. A change here needs a migration."""

from typing import Any, ClassVar

from sqlalchemy import JSON, Double, ForeignKey, Index, Text, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Base(DeclarativeBase):
    type_annotation_map: ClassVar = {dict[str, Any]: JSON, list[dict[str, Any]]: JSON, float: Double, str: Text}


class SetupRow(Base):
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
    __tablename__ = "studies"
    __table_args__ = (UniqueConstraint("setup_id", "key", name="study"),)

    id: Mapped[int] = mapped_column(primary_key=True)
    setup_id: Mapped[int] = mapped_column(ForeignKey("setups.id"))
    key: Mapped[str]
    shape: Mapped[dict[str, Any]]
    work: Mapped[dict[str, Any] | None]
    race: Mapped[dict[str, Any] | None]


class TrialRow(Base):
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
    facts: Mapped[dict[str, Any]]
    finished_at: Mapped[float]


class FinalRow(Base):
    __tablename__ = "finals"

    study_id: Mapped[int] = mapped_column(ForeignKey("studies.id"), primary_key=True)
    finalists: Mapped[list[dict[str, Any]]]
    default_config: Mapped[dict[str, Any]]
    seen_until: Mapped[float]
    reach: Mapped[dict[str, Any] | None]


class CompileFactRow(Base):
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
    facts: Mapped[dict[str, Any]]
    error: Mapped[str]


class JobRow(Base):
    __tablename__ = "jobs"
    __table_args__ = (
        UniqueConstraint("open_key", name="open_job"),
        Index("jobs_by_key", "key"),
        Index("jobs_by_state", "state"),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    key: Mapped[str]
    # The key until the job ends, so that the database itself refuses to queue the same work twice.
    open_key: Mapped[str | None]
    device: Mapped[str]
    kernels: Mapped[list[str]] = mapped_column(JSON)
    request: Mapped[dict[str, Any]]
    state: Mapped[str]
    # Rises each time a server takes the job. Only the holder of the last turn may write to it.
    turn: Mapped[int]
    beats: Mapped[int]
    spent_s: Mapped[float]
    submitted_at: Mapped[float]
    started_at: Mapped[float | None]
    ended_at: Mapped[float | None]
    news: Mapped[dict[str, Any]]
    ending: Mapped[dict[str, Any]]
