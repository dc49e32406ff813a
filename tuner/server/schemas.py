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
    count: Count = Field(1, description="Calls in the workload, which weigh its share of `time_s`")


class Search(_Request):
    """A request to search. The options are those of `tuner search`."""

    shapes: list[Entry] = Field(min_length=1, description="The shapes to search")
    device: Name = Field("auto", description="Refuse the job unless the server's device is this one")
    timer: Literal["profiler", "events"] | None = Field(None, description="Refuse the job unless the server uses it")
    effort: Literal["quick", "normal", "thorough"] | None = Field(
        None, description="How soon to stop searching. The default is normal"
    )
    trials: Count | None = Field(None, description="Distinct configs for each shape, including stored ones")
    time_s: Seconds | None = Field(None, description="--time, in seconds")
    timeout_s: Seconds = Field(60.0, description="--timeout, in seconds")
    exhaustive: bool = Field(False, description="Try every legal config")
    settings: dict[Name, Annotated[list[Name], Field(min_length=1)]] = Field({}, description="--set: values as text")
    retry: Literal["failed", "all"] | None = Field(None, description="Measure stored configs again")
    peers: bool = Field(False, description="Also time the baselines, such as cuBLAS, and the device's peak rates")
    ratios: bool = Field(False, description="Time the baselines once for each new winner, as a model's search does")
    sampler: Literal["guided", "tpe", "random"] = Field(
        "guided", description="What proposes configs. guided is our Gaussian process"
    )
    seed: int = Field(0, ge=0, lt=2**32, description="The seed of all random choices")


class Export(_Request):
    """A request for a table. The options are those of `tuner export`."""

    format: Format = Field("py", description="A Python module, or JSON")
    kernel: Name | Annotated[list[Name], Field(max_length=100)] | None = Field(
        None, description="Only these kernels. The default is all"
    )
    max_configs: Count | None = Field(None, description="Keep only this many configs of each kernel and device")
    allow_interpreter: bool = Field(False, description="Also export rows that were timed in Triton's interpreter")
    device: Name = Field("auto", description="Where rows are checked: auto, none, or the server's device")


class Heading(BaseModel):
    """A job as it is listed, without its progress and results."""

    id: int = Field(description="The job's number")
    state: State = Field(description="A job is open while it is queued or running")
    device: str = Field(description="The device model that the job is for")
    kernels: list[str] = Field(description="The kernels that it searches")
    submitted_at: float = Field(description="Unix time, as are the other two")
    started_at: float | None = Field(description="Null until it starts")
    ended_at: float | None = Field(description="Null until it ends")


class Progress(BaseModel):
    """How far one shape's search has come."""

    label: str = Field(description="The kernel and the shape")
    done: int = Field(description="Trials measured")
    total: int | None = Field(description="The most trials expected, if that is known")
    best_us: float | None = Field(description="The fastest trial so far, in microseconds")


class Failure(BaseModel):
    """One shape's trials that failed for the same cause, in this job or an earlier search."""

    label: str = Field(description="The shape's label in `progress`")
    count: int = Field(description="How many trials failed")
    status: str = Field(description="wrong, invalid, crash or timeout")
    phase: str = Field(description="What was under way, such as compile or run")
    message: str = Field(description="The cause")
    config: str = Field(description="One of the configs that failed")


class JobShape(BaseModel):
    """One shape that a job searches."""

    kernel: str = Field(description="The kernel's name")
    shape: dict[str, Any] = Field(description="With its defaults filled in")
    count: int = Field(description="Calls in the workload")


class Job(Heading):
    """A job with its progress, and once it has ended its results or its error."""

    shapes: list[JobShape] = Field([], description="The distinct shapes that were submitted")
    progress: list[Progress] = Field([], description="One for each shape that has begun")
    failures: list[Failure] = Field([], description="Each shape's commonest causes of failed trials, so far")
    notes: list[str] = Field([], description="Warnings")
    results: list[dict[str, Any]] | None = Field(None, description="As `tuner search --json` prints them")
    labels: list[str] = Field([], description="Each result's label, as in `progress`. Empty in older jobs")
    text: str | None = Field(None, description="As `tuner search` prints them")
    error: str | None = Field(None, description="Why the job failed, if it did")
    exit_status: int | None = Field(None, description="What a local search would exit with, once the job ends")


class Jobs(BaseModel):
    """A page of jobs, newest first."""

    jobs: list[Heading] = Field(description="Pass the last id as `before` for the next page")


class Best(BaseModel):
    """The current results for one shape."""

    results: list[dict[str, Any]] = Field(description="As `tuner best --json` prints them, one for each device model")


class Table(BaseModel):
    """An exported table."""

    table: str = Field(description="The file's text")
    rows: int = Field(description="How many rows it has")
    unchecked: int = Field(description="How many of them are not checked on nearby shapes")
    remarks: list[str] = Field(description="What `tuner export` prints after its first line")
    notes: list[str] = Field(description="Warnings")


class Error(BaseModel):
    """The body of an error response."""

    error: str = Field(description="The cause and the fix")
    notes: list[str] = Field([], description="Warnings")
