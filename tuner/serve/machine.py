"""What the server's devices are, which decides whose jobs it takes and whether old results still hold."""

import pickle
from dataclasses import dataclass
from typing import NamedTuple

from tuner.measure.worker import START_TIMEOUT_S


class Site(NamedTuple):
    """Where jobs run, as `search` takes it."""

    device: str
    ray: str | None


@dataclass(frozen=True)
class Machine:
    """The first of the devices."""

    label: str  # as --device takes it, unless it is remote
    remote: bool
    model: str
    interpreted: bool
    versions: tuple[str, ...]
    hardware: bytes  # pickled, since reading it would bring torch into the server


def probe(site: Site) -> Machine:
    from tuner import fleet
    from tuner_kernels.registry import TEMPLATES

    # A bench needs a template to start, and any will do.
    kernel = next(iter(TEMPLATES))
    with fleet.choose(*site).seats(kernel, START_TIMEOUT_S, shapes=1, trials=0) as groups, groups[0][0] as seat:
        setup, hardware = seat.setup, pickle.dumps(seat.info.hardware)
        versions = setup.variant, setup.driver, setup.timer, setup.triton
        return Machine(seat.label, bool(site.ray), setup.device, setup.interpreted, versions, hardware)
