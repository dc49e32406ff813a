"""The devices of one search: several on this host, or those of a Ray cluster."""

import os

from tuner import backends
from tuner.errors import BadInput
from tuner.fleet.base import Fleet
from tuner.fleet.local import Local


def choose(device: str, ray: str | None = None, timer: str | None = None) -> Fleet:
    if ray is None:
        return Local(backends.choose_devices(device, timer))
    # Ray prints the messages that it has held back as repeats when the process ends, into the results.
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0"}
    try:
        from tuner.fleet.cluster import Cluster
    except ModuleNotFoundError as error:
        raise BadInput(f"--ray needs {error.name}: run `pip install 'triton-tuner[ray]'`") from error
    return Cluster(ray, device, timer)
