"""What the command line asks of a measurement."""

from dataclasses import dataclass
from typing import Any

from benchmarks.store import Store, Unavailable
from benchmarks.suites import Case
from nnjit.measure.engines import installed_peers


@dataclass(frozen=True)
class Job:
    cases: list[Case]
    store: Store
    threads: list[int] | None
    """`None` leaves the counts to the measurement."""
    seconds: float
    peers: list[str] | None
    top: int | None
    options: dict[str, Any]
    """More keywords for `nnjit.load`."""
    subsets: bool = False

    def peers_for(self, path: str) -> list[str]:
        return [peer for peer in installed_peers(path) if self.peers is None or peer in self.peers]

    def own_peer(self, path: str) -> str:
        """The format's own runtime, if it is installed and allowed, else the next peer."""
        if not (peers := self.peers_for(path)):
            raise Unavailable(f"no peer that reads {path} is installed")
        return peers[0]
