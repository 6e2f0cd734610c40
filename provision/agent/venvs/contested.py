"""Settle the files that two wheels own, in one way whatever the device had before.

uv installs wheels side by side, so either may have written last; and the files of a wheel that is
linked from another generation come after both.
"""

import os
from collections import Counter
from contextlib import suppress
from itertools import chain
from typing import Callable, Dict, Iterable, List, Sequence, Set, Tuple

from provision.agent.protocol.contested import precedence
from provision.agent.protocol.transfer import Pinned
from provision.agent.venvs import inventory
from provision.agent.venvs.donors import Donor


def ranked(wheels: Sequence[Pinned]) -> List[Pinned]:
    """The one that wins over all others comes last."""
    return sorted(wheels, key=lambda wheel: precedence(wheel["name"], wheel["unpacked_size"]))


def undisputed(donors: Dict[str, Donor], there: Iterable[str]) -> Set[str]:
    """The donors that have no path of another donor's, and none of those that are `there`."""
    counts = Counter(chain(there, *(donor.files for donor in donors.values())))
    twice = {path for path, count in counts.items() if count > 1}
    return {sha256 for sha256, donor in donors.items() if donor.files.keys().isdisjoint(twice)}


def settle(
    root: str,
    wheels: Sequence[Pinned],
    donors: Dict[str, Donor],
    reinstall: Callable[[str], object],
) -> None:
    """`donors` has those of the wheels that are yet to be linked. Wheels go by hash."""
    infos = {name: info for info, (name, _) in inventory.distributions(root).items()}
    # For each path, the wheels that claim it, each with the hash that it claims.
    claims: Dict[str, List[Tuple[str, str]]] = {}
    for wheel in ranked(wheels):
        place, info = root, infos.get(wheel["name"])
        donor = donors.get(wheel["sha256"])
        if donor and donor.package:
            place, info = donor.root, donor.package["info"]
        for path, claimed in inventory.recorded(place, info) if info else ():
            claims.setdefault(path, []).append((wheel["sha256"], claimed))
    shared = {path: owners for path, owners in claims.items() if len(owners) > 1}
    winners = {
        path: owners[-1][0]
        for path, owners in shared.items()
        if len({claimed for _, claimed in owners}) > 1
    }
    again = set(winners.values()) - donors.keys()
    for wheel in ranked(wheels):
        if wheel["sha256"] in again:
            reinstall(wheel["sha256"])
    for path, winner in winners.items():
        # A RECORD may name any path.
        if winner in donors and not path.startswith(("/", "../")):
            with suppress(FileNotFoundError):
                os.unlink(os.path.join(root, path))
