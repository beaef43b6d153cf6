"""Defines what the run says to Ray's driver, and through that to the host on each node, and what they answer."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

from grpo.workers.cluster.shipment import Shipment
from grpo.workers.job import Job
from grpo.workers.workplace import Bounds

START_SECONDS = 180.0  # for a node to start its host, and to get the users' files


@dataclass(frozen=True)
class Data:
    """Carries some bytes, either way: for the driver those of a node's host, and for a host those of a worker."""

    stream: int
    data: bytes


@dataclass(frozen=True)
class Close:
    """Asks for the process at the other end of a stream to be ended."""

    stream: int


@dataclass(frozen=True)
class Ended:
    """Reports that the process at the other end of a stream has ended, or is out of reach."""

    stream: int
    how: str
    is_out_of_reach: bool = False


# Only between the run and the driver. The driver's first answer may be a text, which says why it can't connect.


@dataclass(frozen=True)
class Connected:
    """Reports that the driver is in the cluster."""

    own_address: str
    has_authentication: bool


@dataclass(frozen=True)
class NodeInfo:
    """Describes a node that Ray has alive, and that has CPUs to offer. The driver sends a list of these often."""

    id: str
    name: str
    cpus: int
    ray_folder: str  # which has Ray's sockets and logs


@dataclass(frozen=True)
class Open:
    """Asks for a host on the node."""

    stream: int
    node_id: str


# Only between the run and a host. The host begins with its `build`, and may answer the plan with a refusal, a text.


@dataclass(frozen=True)
class Plan:
    """Tells a host all that it needs to start workers."""

    jobs: list[Job]
    bounds: Bounds
    shipment: Shipment
    variables: dict[str, str]
    own_address: str  # the run's
    open_port: int  # at that address, to try whether agents can reach the run


@dataclass(frozen=True)
class FilesWanted:
    """Asks for the contents of the shipment's files."""


@dataclass(frozen=True)
class Prepared:
    """Reports that a host can start workers."""

    has_a_copy: bool  # of the users' files, as it lacks their own


@dataclass(frozen=True)
class Start:
    """Asks for a worker's process."""

    stream: int
    keys: list[str]  # of its jobs
    name: str


@dataclass(frozen=True)
class Signal:
    """Asks for a signal to be sent in a worker."""

    stream: int
    pid: int
    number: int


@dataclass(frozen=True)
class Logged:
    """Carries what a worker has printed."""

    stream: int
    data: bytes


@dataclass(frozen=True)
class Ping:
    """Asks a host for what its workers have printed, and then for this message back."""

    number: int


@dataclass(frozen=True)
class Quit:
    """Asks a host to clean up and end."""


@functools.cache
def build() -> str:
    """Returns a digest of this installation of grpo, since both ends must mean the same by a message."""
    package = Path(__file__).parents[2]
    files = sorted(package.rglob("*.py"))
    code = [file.read_bytes() for file in files if not file.is_relative_to(package / "examples")]  # only in a wheel
    return hashlib.sha256(b"\0".join(code)).hexdigest()
