"""What actions and signals have asked of the run since the last boundary."""

import dataclasses
import functools

from stationkeep.actions.run import Rollback
from stationkeep.distribute.team import Team


@dataclasses.dataclass(frozen=True)
class Requests:
    stop: str | None = None
    save: bool = False
    rollback: Rollback | None = None
    signalled: bool = False

    def merged_with(self, other: "Requests") -> "Requests":
        both = self.rollback and other.rollback and self.rollback.merged_with(other.rollback)
        return Requests(
            other.stop if self.stop is None else self.stop,
            self.save or other.save,
            both or self.rollback or other.rollback,
            self.signalled or other.signalled,
        )

    def agreed(self, team: Team) -> "Requests":
        """What any worker has asked for."""
        if team.size == 1:
            return self
        shared = [
            Requests(**{**fields, "rollback": fields["rollback"] and Rollback(**fields["rollback"])})
            for fields in team.share(dataclasses.asdict(self))
        ]
        return functools.reduce(Requests.merged_with, shared)
