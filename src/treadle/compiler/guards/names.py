"""The attribute names that a call spells, each of which is followed on every object."""

from __future__ import annotations

from collections.abc import Callable

Follower = Callable[[str, str], None]  # Follows one name, from one line, on one object.


class Names:
    """Calls each follower once for each name, whichever of the two came first."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # With the line that first spelled each.
        self._followers: list[Follower] = []

    def spell(self, name: str, line: str) -> None:
        """Notes that this line uses `name` as an attribute."""
        if name not in self._names:
            self._names[name] = line
            for follow in list(self._followers):
                follow(name, line)

    def add_follower(self, follow: Follower) -> None:
        """Has `follow` called for the names so far, and for all later ones."""
        self._followers.append(follow)
        for name, line in list(self._names.items()):
            follow(name, line)
