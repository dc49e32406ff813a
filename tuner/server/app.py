"""The HTTP routes. Their docstrings are shown at /docs."""

import logging
from collections.abc import Collection
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Path, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from tuner.errors import BadInput, TunerError
from tuner.server import pages, schemas
from tuner.server.protocol import Refused
from tuner.server.security import RequestGuard
from tuner.server.service import Service
from tuner_db import StoreError
from tuner_db.jobs import Job, State

log = logging.getLogger(__name__)

JobId = Annotated[int, Path(ge=0, lt=2**31, description="The job's number")]


def create_app(service: Service, token: str | None, hosts: Collection[str] = ()) -> FastAPI:
    """Returns the FastAPI app for a service. `hosts` are the names, besides loopback, that it answers to."""
    app = FastAPI(
        title="Triton tuner",
        version="1",
        # FastAPI's own pages load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": {"model": schemas.Error}},
        # This only documents the token. RequestGuard checks it, for /docs too.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if token else [],
    )
    app.add_middleware(RequestGuard, token=token, hosts=hosts)

    def error_response(request: Request, error: Exception) -> Response:
        status, message = _status_and_message(error)
        return JSONResponse({"error": service.redact(message).encode(errors="replace").decode()}, status)

    for kind in (TunerError, StoreError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, error_response)

    def job_response(job: Job) -> schemas.Job:
        fields = vars(job) | job.updates | job.result | {"shapes": job.request["shapes"]}
        error = job.result.get("error")
        return schemas.Job.model_validate(fields | {"error": error and service.redact(error)})

    def export_error(result: dict[str, Any]) -> Response:
        body = {"error": service.redact(result["error"]), "notes": result["notes"]}
        return JSONResponse(body, 400 if result["exit_status"] == BadInput.exit_status else 409)

    @app.post("/v1/jobs", status_code=201, responses={200: {"model": schemas.Job, "description": "An earlier job"}})
    def submit(search: schemas.Search, response: Response) -> schemas.Job:
        """Queues a search, unless the same work is queued, running or done."""
        job, new = service.submit(search.model_dump())
        response.status_code = 201 if new else 200
        return job_response(job)

    @app.get("/v1/jobs")
    def jobs(
        state: Annotated[State | None, Query(description="Only jobs in this state")] = None,
        before: Annotated[int | None, Query(ge=1, lt=2**31, description="Only jobs with a lower id")] = None,
        limit: Annotated[int, Query(ge=1, le=1000, description="The most jobs to list")] = 100,
    ) -> schemas.Jobs:
        """Lists jobs, newest first."""
        return schemas.Jobs(jobs=[schemas.Heading(**vars(each)) for each in service.jobs.newest(limit, state, before)])

    @app.get("/v1/jobs/{id}")
    def job(id: JobId) -> schemas.Job:
        """Returns a job's state, progress and results. Poll this to follow it."""
        return job_response(service.job(id))

    @app.post("/v1/jobs/{id}/cancel")
    def cancel(id: JobId) -> schemas.Job:
        """Cancels a job. Its finished trials stay stored. A job that has already ended is not changed."""
        return job_response(service.cancel(id))

    @app.get("/v1/best")
    def best(
        kernel: Annotated[schemas.Name, Query(description="The kernel's name")],
        shape: Annotated[str, Query(description="As --shape takes it")],
        device: Annotated[schemas.Name | None, Query(description="Only this device model")] = None,
    ) -> schemas.Best:
        """Returns the current best config for exactly this shape."""
        return schemas.Best(results=service.best(kernel, shape, device))

    @app.get(
        "/v1/table",
        response_class=Response,
        responses={200: {"content": {"text/x-python": {}, "application/json": {"schema": {"type": "object"}}}}},
    )
    def table(
        format: Annotated[schemas.Format, Query(description="A Python module, or JSON")] = "py",
        kernel: Annotated[schemas.Name | None, Query(description="Only this kernel")] = None,
        max_configs: Annotated[int | None, Query(ge=1, lt=2**63, description="As `tuner export --max-configs`")] = None,
        allow_interpreter: Annotated[bool, Query(description="As `tuner export --allow-interpreter`")] = False,
    ) -> Response:
        """Downloads the table as a file, from stored results only."""
        options = {
            "format": format,
            "kernel": kernel,
            "max_configs": max_configs,
            "allow_interpreter": allow_interpreter,
        }
        if "error" in (result := service.export(options | {"device": "none"})):
            return export_error(result)
        kind = "application/json" if format == "json" else "text/x-python"
        return Response(result["table"], 200, {"Content-Disposition": f'attachment; filename="table.{format}"'}, kind)

    @app.post("/v1/table", response_model=schemas.Table)
    def export(export: schemas.Export) -> Any:
        """Runs `tuner export`: checks the rows on the server's device, and returns the table with its warnings."""
        result = service.export(export.model_dump())
        return export_error(result) if "error" in result else result

    @app.get("/", response_class=HTMLResponse)
    def dashboard() -> Response:
        """Returns the page of `tuner report`, with every trial so far."""
        return _page_response(service.dashboard())

    @app.get("/queue", response_class=HTMLResponse)
    def queue_page() -> Response:
        """Returns the page that lists the jobs."""
        return _page_response(pages.queue())

    @app.get("/queue/{id}", response_class=HTMLResponse)
    def job_page(id: JobId) -> Response:
        """Returns the page that follows one job."""
        return _page_response(pages.job(id), 200 if service.jobs.get(id) else 404)

    @app.get("/docs", include_in_schema=False)
    def docs_page() -> Response:
        return _page_response(pages.docs(app.openapi()))

    # Only the dashboard uses this, so it is not under /v1.
    @app.get("/status", include_in_schema=False)
    def status() -> dict[str, Any]:
        return service.status()

    return app


def _page_response(html: str, status: int = 200) -> Response:
    # In another site's frame, a page's Cancel button could be clicked unknowingly.
    return HTMLResponse(html, status, {"Cache-Control": "no-store", "X-Frame-Options": "DENY"})


def _status_and_message(error: Exception) -> tuple[int, str]:
    match error:
        case Refused():
            return error.status, str(error)
        case BadInput():
            return 400, str(error)
        case RequestValidationError():
            first = error.errors()[0]
            return 422, f"{'.'.join(map(str, first['loc']))}: {first['msg']} (/docs describes the fields)"
        case HTTPException():
            return error.status_code, f"{error.detail}: /docs lists the routes"
        case StoreError():
            log.warning("%s", error)
            return 503, "the server cannot use its database: try again, or tell its operator"
    return 500, str(error)
