"""The parts that a session is given, and the state that its helpers share."""

import dataclasses

from stationkeep.actions.registry import Registry
from stationkeep.checkpoints.protocols import Checkpointer
from stationkeep.checkpoints.registry import Stage, StateRegistry
from stationkeep.diagnosis.diagnoser import Diagnoser
from stationkeep.distribute.team import team_of
from stationkeep.reporting.run_log import RunLog
from stationkeep.session.engine import Engine
from stationkeep.session.phases import Phases
from stationkeep.session.signals import Signals
from stationkeep.session.state import RunState
from stationkeep.step.protocol import Hooks


@dataclasses.dataclass
class Parts:
    """All that a session works with. The checkpointer has to save the same `registry`."""

    engine: Engine
    checkpointer: Checkpointer
    registry: StateRegistry
    actions: Registry
    log: RunLog
    signals: Signals = dataclasses.field(default_factory=Signals)

    def __post_init__(self) -> None:
        self.state = RunState()
        self.phases = Phases()
        self.team = team_of(self.engine.strategy)
        self.diagnoser = Diagnoser(self.engine.loop, self.engine.strategy, self.registry, self.log.warn)
        self.registry.register("boundary", self.state, Stage.ACTIONS | Stage.EVALUATION)
        self.log.current_step = lambda: self.state.step
        self.log.seconds_spent = self.phases.totals

    def read_step(self) -> None:
        self.state.step = int(self.engine.global_step.numpy())

    def prepare_training(self) -> None:
        """Hands the actions' hooks to the parts that call them."""
        self.diagnoser.prepare(self.actions.hooks("on_incident"))
        traced = (self.actions.hooks(field.name) for field in dataclasses.fields(Hooks))
        self.engine.prepare_training(Hooks(*traced), self.checkpointer.saver.watched_weights)

    def pause(self, reason: str) -> None:
        """Has the call save and end as soon as it can. Any thread may ask for it."""
        if not self.state.is_training:
            return self.state.request(pause=reason)
        self.signals.pause_reason = self.signals.pause_reason or reason
        self.engine.loop.set_interrupted(True)
