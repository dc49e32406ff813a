"""A Ray cluster's devices. Ray places and restarts the actors; the search and its database stay in this process."""

import contextlib
import logging
import math
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self
from urllib.parse import urlsplit

import ray

from tuner.backends.base import DeviceInfo
from tuner.errors import BadInput, TunerError, describe_error
from tuner.fleet import luggage
from tuner.fleet.actor import Actor
from tuner.measure.ceilings import Ceilings
from tuner_db import Outcome, Setup
from tuner_kernels.template import Config, Shape

log = logging.getLogger(__name__)

_MODEL = "accelerator_type:"
# More than a bench's trials in flight, with those that it has abandoned.
_CALLS_AT_ONCE = 128
_CONNECT_S, _CLOSE_S, _POLL_S = 10, 5, 0.5
# Longer than a worker takes to start on a free device.
_QUIET_S = 10


class Cluster:
    def __init__(self, address: str, device: str, timer: str | None = None) -> None:
        self._kind, self._timer = device.lower().removesuffix(":all"), timer
        if self._kind not in ("auto", "xpu", "cuda", "cpu"):
            raise BadInput(f"Ray chooses among the devices, so --device cannot be {device}: use auto, xpu, cuda or cpu")
        _connect(address)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        has_gpus = any(node.get("GPU") for node in nodes)
        self._kind = "cpu" if self._kind == "auto" and not has_gpus else self._kind
        self.timing = "interpreter" if self._kind == "cpu" else "device"
        self._resource = "CPU" if self._kind == "cpu" else "GPU"
        # For each model of accelerator, how many there are, and the most on one node.
        self._counts: Counter[str] = Counter()
        self._densest: Counter[str] = Counter()
        for node in nodes:
            model = "" if self._kind == "cpu" else next((name for name in node if name.startswith(_MODEL)), "")
            if self._kind in ("auto", "cpu") or not model or ("intel" in model.lower()) == (self._kind == "xpu"):
                self._counts[model] += int(node.get(self._resource, 0))
                self._densest[model] = max(self._densest[model], int(node.get(self._resource, 0)))
        if not (counts := +self._counts):
            raise BadInput(f"the Ray cluster has no {self._kind} device: start a node that has one, or change --device")
        self._counts = counts

    @contextlib.contextmanager
    def seats(self, kernel: str, timeout_s: float, shapes: int, trials: float) -> Iterator[list[list["RemoteBench"]]]:
        packed = luggage.pack(kernel)

        def seat(model: str) -> RemoteBench:
            actor: Any = ray.remote(Actor).options(
                num_cpus=int(self._resource == "CPU"), num_gpus=int(self._resource == "GPU"),
                resources={model: 0.001} if model else {}, scheduling_strategy="SPREAD",
                max_concurrency=_CALLS_AT_ONCE, max_restarts=-1, max_task_retries=-1,
            )  # fmt: skip
            share = 1 / self._densest[model]
            handle = actor.remote(packed, self._kind, timeout_s, shapes * trials, share, self._timer)
            return RemoteBench(handle, f"a device ({model.removeprefix(_MODEL) or self._kind})")

        with contextlib.ExitStack() as stack:
            yield [
                [stack.push(seat(model)) for _ in range(min(count, shapes))] for model, count in self._counts.items()
            ]


class RemoteBench:
    setup: Setup
    info: DeviceInfo
    check: str

    def __init__(self, actor: Any, label: str) -> None:
        self.actor, self.label = actor, label
        self.threads = ThreadPoolExecutor(_CALLS_AT_ONCE)
        self._ready, self._closing, self._closed = False, threading.Lock(), False

    def __enter__(self) -> Self:
        start = time.monotonic()
        self.wait(self.actor.__ray_ready__.remote(), "Ray to find")
        self._queued_s = time.monotonic() - start
        self.setup, self.info, self.check, self.width = self.wait(self.actor.describe.remote())
        self._ready = True
        for warning in self.info.warnings:
            log.warning("%s", warning)
        return self

    def __exit__(self, *_: object) -> None:
        """Frees the device, on which Ray can then restart an actor that lost its node."""
        with self._closing:
            if not self._closed:
                self._closed = True
                if self._ready:
                    ray.wait([self.actor.close.remote()], timeout=_CLOSE_S)
                ray.kill(self.actor)
                self.threads.shutdown(wait=False)

    def claim(self) -> float:
        call = self.actor.on_bench.remote(self.setup, "claim")
        return self._queued_s + self.wait(call, "another search to be done with")

    def track(self, shape: Shape, seed: int) -> "RemoteTrack":
        return RemoteTrack(self, shape, seed)

    def ceilings(self) -> Ceilings:
        return self.wait(self.actor.on_bench.remote(self.setup, "ceilings"))

    def wait(self, call: Any, waiting_for: str = "") -> Any:
        polls = 0
        while not (self._closed or ray.wait([call], timeout=_POLL_S)[0]):
            polls += 1
            if waiting_for and polls == _QUIET_S / _POLL_S:
                log.warning("Waiting for %s %s.", waiting_for, self.label)
        if self._closed:
            raise TunerError("the search has ended")
        try:
            return ray.get(call)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            raise (
                cause if isinstance(cause, TunerError) else TunerError(f"{self.label}: {describe_error(cause)}")
            ) from error


class RemoteTrack:
    def __init__(self, bench: RemoteBench, shape: Shape, seed: int) -> None:
        self._bench, self._where = bench, (bench.setup, shape, seed)
        self.width, self.best_us = bench.width, math.inf
        self._built = self._call("built")

    def built(self) -> list[Config]:
        return self._built

    def submit(self, config: Config) -> Future[Outcome]:
        call = self._bench.actor.trial.remote(*self._where, config, self.best_us)
        return self._bench.threads.submit(self._bench.wait, call)

    def abandon(self) -> None:
        self._call("abandon")

    def recheck(self, config: Config) -> Outcome:
        return self._call("recheck", config)

    def race(self, configs: Sequence[Config]) -> list[list[float]] | Outcome:
        return self._call("race", configs)

    def compare(self, config: Config) -> tuple[list[float], dict[str, list[float]], dict[str, str]]:
        return self._call("compare", config)

    def _call(self, method: str, *args: Any) -> Any:
        return self._bench.wait(self._bench.actor.on_track.remote(*self._where, method, *args))


def _connect(address: str) -> None:
    """Only ever to a cluster that runs already: Ray would take "local" as an order to start one."""
    if ray.is_initialized():
        return
    try:
        if address != "auto":
            # Ray itself would try for many minutes.
            where = urlsplit(address if "://" in address else f"//{address}")
            if not (where.hostname and where.port):
                raise ValueError("it needs a host and a port")
            socket.create_connection((where.hostname, where.port), _CONNECT_S).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot reach Ray at {address} ({error}): give the head's HOST:PORT, or auto") from error
