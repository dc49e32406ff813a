"""The JSON of version 1. A field can be added here, but never changed or dropped."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tuner_db.jobs import State

Seconds = Annotated[float, Field(gt=0, le=20 * 24 * 3600)]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Name = Annotated[str, Field(max_length=200)]
Format = Literal["py", "json"]


class _Asked(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Entry(_Asked):
    kernel: Name = Field(description="A built-in's name, or that of a template which the operator registered")
    shape: str | dict[str, bool | int | float | str] = Field(description="As --shape takes it, or as an object")
    count: Count = 1


class Search(_Asked):
    """The options are those of `tuner search`."""

    shapes: list[Entry] = Field(min_length=1)
    device: Name = Field("auto", description="Refuse the job unless the server's device is this one")
    timer: Literal["profiler", "events"] | None = Field(None, description="Refuse the job unless the server uses it")
    effort: Literal["quick", "normal", "thorough"] | None = None
    trials: Count | None = None
    time_s: Seconds | None = None
    timeout_s: Seconds = 60.0
    exhaustive: bool = False
    settings: dict[Name, Annotated[list[Name], Field(min_length=1)]] = Field({}, description="--set: values as text")
    retry: Literal["failed", "all"] | None = None
    peers: bool = False
    sampler: Literal["guided", "tpe", "random"] = "guided"
    seed: int = Field(0, ge=0, lt=2**32)


class Export(_Asked):
    """The options are those of `tuner export`."""

    format: Format = "py"
    kernel: Name | None = None
    max_configs: Count | None = None
    allow_interpreter: bool = False
    device: Name = Field("auto", description="Where rows are checked: auto, none, or the server's device")


class Heading(BaseModel):
    id: int
    state: State
    device: str = Field(description="The device model that the job is for")
    kernels: list[str]
    submitted_at: float = Field(description="Unix time, as are the other two")
    started_at: float | None
    ended_at: float | None


class Progress(BaseModel):
    label: str
    done: int
    total: int | None
    best_us: float | None


class Job(Heading):
    progress: list[Progress] = Field([], description="One for each shape that has begun")
    notes: list[str] = Field([], description="Warnings")
    results: list[dict[str, Any]] | None = Field(None, description="As `tuner search --json` prints them")
    text: str | None = Field(None, description="As `tuner search` prints them")
    error: str | None = None
    exit_status: int | None = Field(None, description="That of a local search, once the job is done or has failed")


class Jobs(BaseModel):
    jobs: list[Heading]


class Best(BaseModel):
    results: list[dict[str, Any]] = Field(description="As `tuner best --json` prints them, one for each device model")


class Table(BaseModel):
    table: str = Field(description="The file's text")
    rows: int
    unchecked: int
    remarks: list[str] = Field(description="What `tuner export` prints after its first line")
    notes: list[str] = Field(description="Warnings")


class Error(BaseModel):
    error: str = Field(description="The cause and the mend")
    notes: list[str] = []
