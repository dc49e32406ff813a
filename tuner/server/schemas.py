"""The JSON of the /v1 routes. Fields may be added, but no field or model name may be changed or dropped."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from tuner_db.jobs import State

Seconds = Annotated[float, Field(gt=0, le=20 * 24 * 3600)]
Count = Annotated[int, Field(ge=1, lt=2**63)]
Name = Annotated[str, Field(max_length=200)]
Format = Literal["py", "json"]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Entry(_Request):
    """One shape of one kernel, and how often the workload calls it."""

    kernel: Name = Field(description="A built-in's name, or that of a template which the operator registered")
    shape: str | dict[str, bool | int | float | str] = Field(description="As --shape takes it, or as an object")
    count: Count = 1


class Search(_Request):
    """A request to search. The options are those of `tuner search`."""

    shapes: list[Entry] = Field(min_length=1)
    device: Name = Field("auto", description="Refuse the job unless the server's device is this one")
    timer: Literal["profiler", "events"] | None = Field(None, description="Refuse the job unless the server uses it")
    effort: Literal["quick", "normal", "thorough"] | None = None
    trials: Count | None = None
    time_s: Seconds | None = Field(None, description="--time, in seconds")
    timeout_s: Seconds = Field(60.0, description="--timeout, in seconds")
    exhaustive: bool = False
    settings: dict[Name, Annotated[list[Name], Field(min_length=1)]] = Field({}, description="--set: values as text")
    retry: Literal["failed", "all"] | None = None
    peers: bool = Field(False, description="Also time the baselines, such as cuBLAS, and the device's peak rates")
    ratios: bool = Field(False, description="Time the baselines once for each new winner, as a model's search does")
    sampler: Literal["guided", "tpe", "random"] = "guided"
    seed: int = Field(0, ge=0, lt=2**32)


class Export(_Request):
    """A request for a table. The options are those of `tuner export`."""

    format: Format = "py"
    kernel: Name | Annotated[list[Name], Field(max_length=100)] | None = None
    max_configs: Count | None = None
    allow_interpreter: bool = False
    device: Name = Field("auto", description="Where rows are checked: auto, none, or the server's device")


class Heading(BaseModel):
    """A job as it is listed, without its progress and results."""

    id: int
    state: State
    device: str = Field(description="The device model that the job is for")
    kernels: list[str]
    submitted_at: float = Field(description="Unix time, as are the other two")
    started_at: float | None
    ended_at: float | None


class Progress(BaseModel):
    """How far one shape's search has come."""

    label: str
    done: int
    total: int | None
    best_us: float | None


class Failure(BaseModel):
    """One shape's trials that failed for the same cause, in this job or an earlier search."""

    label: str = Field(description="The shape's label in `progress`")
    count: int
    status: str = Field(description="wrong, invalid, crash or timeout")
    phase: str
    message: str
    config: str = Field(description="One of the configs that failed")


class JobShape(BaseModel):
    """One shape that a job searches."""

    kernel: str
    shape: dict[str, Any] = Field(description="With its defaults filled in")
    count: int


class Job(Heading):
    """A job with its progress, and once it has ended its results or its error."""

    shapes: list[JobShape] = Field([], description="The distinct shapes that were submitted")
    progress: list[Progress] = Field([], description="One for each shape that has begun")
    failures: list[Failure] = Field([], description="Each shape's commonest causes of failed trials, so far")
    notes: list[str] = Field([], description="Warnings")
    results: list[dict[str, Any]] | None = Field(None, description="As `tuner search --json` prints them")
    labels: list[str] = Field([], description="Each result's label, as in `progress`. Empty in older jobs")
    text: str | None = Field(None, description="As `tuner search` prints them")
    error: str | None = None
    exit_status: int | None = Field(None, description="What a local search would exit with, once the job ends")


class Jobs(BaseModel):
    """A page of jobs, newest first."""

    jobs: list[Heading]


class Best(BaseModel):
    """The current results for one shape."""

    results: list[dict[str, Any]] = Field(description="As `tuner best --json` prints them, one for each device model")


class Table(BaseModel):
    """An exported table."""

    table: str = Field(description="The file's text")
    rows: int
    unchecked: int
    remarks: list[str] = Field(description="What `tuner export` prints after its first line")
    notes: list[str] = Field(description="Warnings")


class Error(BaseModel):
    """The body of an error response."""

    error: str = Field(description="The cause and the fix")
    notes: list[str] = []
