"""Calls the actions, and has the workers agree on what those have asked for."""

from stationkeep.actions.base import Output
from stationkeep.actions.run import Rollback
from stationkeep.session.parts import Parts
from stationkeep.session.state import Requests


class RollBack(BaseException):
    """Skips the rest of a boundary. It carries no request where an action has gone back by itself."""

    def __init__(self, request: Rollback | None) -> None:
        self.request = request
        self.is_divergence = request is None


def run_actions(
    parts: Parts, phase: str, output: Output, *, guards: bool, even_if_not_due: bool = False
) -> None:
    """Calls either the guards or the other actions of a phase, in the order in which they were added."""
    state = parts.state
    for added in parts.actions.group(phase, guards=guards):
        parts.team.meet()  # Even reading a variable may be a collective.
        if even_if_not_due or added.cadence.is_due(state.step, output, parts.team.from_chief):
            state.phase = phase
            with parts.phases(f"action {added.name}"):
                added.action(output)
            state.non_finite = state.non_finite or None  # It may have changed the weights.
            if state.is_training and parts.engine.is_before(state.step):
                raise RollBack(None)
    state.phase = phase


def run_guards(parts: Parts, *, even_if_not_due: bool = False) -> None:
    """Shows the last loop's output to the guards. Raises `RollBack` if one finds a divergence."""
    run_actions(parts, "train", parts.state.output, guards=True, even_if_not_due=even_if_not_due)
    try:
        agree(parts)
    except RollBack as rollback:
        rollback.is_divergence = True
        raise


def run_guards_early(parts: Parts) -> None:
    """Runs the guards on an unfinished loop. They will see it again, so only a rollback of theirs counts now."""
    put_back = parts.actions.states.snapshot()
    run_guards(parts)
    put_back()
    parts.state.requests = parts.state.requests.only_interruptions()


def agree(parts: Parts) -> Requests:
    """Pools every worker's requests and signals, and returns them. Raises `RollBack` if any asks for one."""
    state, signals = parts.state, parts.signals
    if signals.are_pending:
        state.request(signalled=signals.preempt, pause=signals.pause_reason)
    state.requests = state.requests.agreed(parts.team)
    if state.requests.rollback:
        raise RollBack(state.requests.rollback)
    return state.requests
