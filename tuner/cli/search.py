import dataclasses
from typing import Any

import click

from tuner import results
from tuner.cli import display, options
from tuner.errors import TunerError


@click.command("search")
@options.sources
@options.devices
@options.effort
@options.trials
@click.option(
    "--time", "time_s", callback=options.seconds, metavar="90s", help="Time to search, for all shapes together."
)
@options.timeout(60, "Limit on one config's compile, and on its run.")
@click.option("--exhaustive", is_flag=True, help="Try every legal config.")
@options.settings
@click.option("--retry", type=click.Choice(["failed", "all"]), help="Measure stored configs again.")
@click.option("--peers", is_flag=True, help="Also time the template's peers and the device's ceilings, for reports.")
@options.sampler
@options.seed
@options.db
@options.as_json
def command(device: str, ray: str | None, as_json: bool, **request: Any) -> None:
    """Find each shape's fastest correct config. Running it again resumes it."""
    from tuner import fleet
    from tuner.search import job, plan
    from tuner.shapefiles import workload

    sources = workload.Sources(**{each.name: request.pop(each.name) for each in dataclasses.fields(workload.Sources)})
    with display.progress() as watch:
        chosen = fleet.choose(device, ray)
        found = job.run_all(plan.requests_for(workload.gather(sources), **request), chosen, watch)
    if as_json:
        display.print_json({"results": [results.as_json(r.study, r.default) | {"measured": r.measured} for r in found]})
    else:
        display.print_studies([result.study for result in found])
    if failed := [result.study for result in found if result.study.best is None]:
        causes = "; ".join(results.failures(failed[0])[:3])
        raise TunerError(f"no correct config for {', '.join(study.title for study in failed)}: {causes}")
