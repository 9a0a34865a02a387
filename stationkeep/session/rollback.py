"""Takes a run back to an earlier checkpoint, and past the data that has spoiled it."""

import dataclasses

from stationkeep.actions.run import Rollback, Run
from stationkeep.session.parts import Parts

# As under Orbit, the data goes on where an action has gone back. It would meet the same batches for ever.
_BY_AN_ACTION = Rollback("an action restored an earlier step", replay=False)


def roll_back(parts: Parts, run: Run, request: Rollback | None, *, is_divergence: bool) -> None:
    """Carries out a request. Without one, an action has restored a checkpoint already."""
    state, restorer = parts.state, parts.checkpointer.restorer
    failed_at = state.step
    state.count_rollback(request)
    state.requests = state.requests.only_interruptions()
    state.non_finite = None
    report_incident = parts.diagnoser.note_divergence(failed_at) if is_divergence else None
    chosen = request or _BY_AN_ACTION

    def choose_data() -> None:
        if report_incident:
            report_incident()
        culprits = parts.diagnoser.culprits(failed_at) if chosen.find_culprits else None
        state.culprits = len(culprits or ())
        if culprits is None:
            parts.engine.leave_out(chosen, [])
        else:
            parts.engine.leave_out(dataclasses.replace(chosen, replay=True), culprits)

    if request:
        restorer.roll_back(request.reason, request.min_steps_back, choose_data)
    else:
        choose_data()
        restorer.abandon_later(chosen.reason)
    parts.read_step()
    if state.culprits:
        parts.log.emit("left_out", batches=state.culprits * parts.engine.loop.batches_per_step)
    for after_rollback in parts.actions.hooks("after_rollback"):
        after_rollback(run)
