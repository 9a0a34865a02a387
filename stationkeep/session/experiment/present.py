"""The experiment that the code asks for now, gathered from the parts of a run."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from stationkeep._compat.variables import copies, plain
from stationkeep.actions.registry import Registration
from stationkeep.checkpoints import description
from stationkeep.checkpoints.description import Description, Difference, Setting, Settings
from stationkeep.checkpoints.objects import provenance
from stationkeep.distribute.team import team_of
from stationkeep.optimization.adapters import Adapter
from stationkeep.optimization.variables import Undo, distinct
from stationkeep.session.experiment import step
from stationkeep.session.experiment.held import SEED, HeldVariables, SavedValues, TrainedVariables
from stationkeep.session.experiment.hooks import Hooks
from stationkeep.session.experiment.part import Part
from stationkeep.step.discovery import TracedStep

START = "the weights that the run starts from"
UPDATES_AT_START = "the optimizer's updates before the run"


class Present:
    """The description of the present experiment. It starts out empty, and each way in adds what it knows.

    Args:
        actions: Gives the actions that the run has now.
        load_start: Loads into a model the weights that a new run would start from.

    Attributes:
        outputs: The paths that callbacks write to.
        is_a_later_phase: The call says that it goes on from earlier training, as `initial_epoch` does.
    """

    def __init__(
        self,
        directory: str,
        actions: Callable[[], Iterable[Registration]] = tuple,
        load_start: Callable[[Any], None] | None = None,
    ) -> None:
        self.directory, self._registrations, self._load_start = directory, actions, load_start
        self.outputs: list[str] = []
        self.is_a_later_phase = False
        self.held = HeldVariables({}, (), directory)
        self._trained = TrainedVariables([], [], directory)
        python = ".".join(map(str, sys.version_info[:2]))
        self._part = Part(environment={"scheme": description.SCHEME, "python": python})
        self._traced: TracedStep | None = None
        self._actions: Hooks | None = None
        self._at_start: Settings = {}
        self._updates, self.is_at_step_zero = 0, True

    def add_step(self, traced: TracedStep, data: Part, callbacks: Iterable[Any] = ()) -> None:
        """Describes a guarded run. Every worker has to call it, since each has data of its own."""
        setup, self._traced = traced.setup, traced
        own = step.of_step(traced)
        used = {
            id(copy)
            for v in step.variables_used(traced) + list(data.variables.values())
            for copy in copies(v)
        }

        def is_used(variable: Any) -> bool:
            return id(copies(plain(variable))[0]) in used

        own |= Hooks("callbacks", setup.model, is_used).add((each, None) for each in callbacks)
        self._actions = Hooks("actions", setup.model, is_used)
        self._part |= own | data
        self.add_actions()
        # A script in stages adds others as it goes, also when it is run again.
        self._actions.are_required = False
        self._share(data.settings)
        trained = distinct(variable for call in traced.calls for variable in call.variables)
        self._trained = TrainedVariables(trained, list(setup.adapters.values()), self.directory)
        referred_to = [layer for values in self._part.values for layer in values.layers]
        models = [setup.model, traced.step.attributes(), referred_to]
        self.held = HeldVariables(self._part.variables, models, self.directory)

    def add_trace(self, traced: TracedStep, name: str) -> None:
        """Describes the trace of that name, which the step has gained since it was described."""
        self._traced, own = traced, step.of_step(traced).settings
        self._part.settings |= {key: each for key, each in own.items() if key.partition("/")[0] == name}

    def _share(self, data: Settings) -> None:
        """Leaves every worker with the chief's description, and the others' data under their numbers."""
        assert self._traced is not None
        team, part = team_of(self._traced.setup.replicas.strategy), self._part
        part.environment["workers"] = str(team.size)
        part.settings |= {name: each.depending_on("workers") for name, each in data.items()}
        if team.size > 1:
            own = Description(
                part.settings if team.is_chief else {n: part.settings[n] for n in data}, part.environment
            )
            chiefs, *others = map(Description.from_json, team.share(own.as_json()))
            part.settings, part.environment = dict(chiefs.settings), dict(chiefs.environment)
            for index, other in enumerate(others, 1):
                part.settings |= description.renamed(other.settings, "", f"worker {index}/")

    def add_rates(self, adapters: list[Adapter]) -> None:
        """Describes a run whose step is its own. Of that, only the learning rates are known."""
        names = (
            ["optimizer"] if len(adapters) == 1 else [f"optimizer {index}" for index in range(len(adapters))]
        )
        held = (step.of_hyperparameters(*pair).variables for pair in zip(names, adapters, strict=True))
        rates = {name: v for each in held for name, v in each.items() if name.endswith("/learning_rate")}
        self.held = HeldVariables(rates, (), self.directory)

    def add_actions(self) -> None:
        if self._actions is not None:
            self._part |= self._actions.add((each.action, each.when) for each in self._registrations())

    @property
    def rate_names(self) -> list[str]:
        return [name for name in self.held.variables if name.endswith("/learning_rate")]

    def is_lasting(self, name: str) -> bool:
        """Returns whether a setting is of the run's start, which a later call may no longer see."""
        return name in self.held.variables or name in (SEED, START, UPDATES_AT_START)

    def look(self) -> None:
        """Reads what the variables hold, ahead of a restore."""
        self._trained.look()
        with self._as_at_the_start() as is_known:
            self.held.look(self._trained.at_start)
        if not is_known:
            self.held.settings = {name: self.held.settings[name] for name in self.rate_names}
        if self._traced is not None:
            setup = self._traced.setup
            self._updates = max(int(copies(each.iterations)[0].numpy()) for each in setup.adapters.values())
            self.is_at_step_zero = not copies(setup.global_step)[0].numpy()
            start = self._trained.start()
            # It is never compared, which a digest that is always the same sees to.
            self._at_start = {UPDATES_AT_START: Setting(str(self._updates), ("any",))}
            if start:
                self._at_start[START] = start

    @contextlib.contextmanager
    def _as_at_the_start(self) -> Iterator[bool]:
        """Puts the weights that a new run starts from into the model for a while. Yields whether they can be had."""
        has_weights = any(variable.shape.rank for variable in self.held.variables.values())
        if not (self._load_start and self._traced and has_weights):
            yield True
            return
        model = self._traced.setup.model
        variables = distinct(variable for part in tf.nest.flatten(model) for variable in part.variables)
        with Undo(variables).restoring(), provenance.kept(variables):
            try:
                self._load_start(model)
            except (OSError, ValueError):  # A resume does not need them, and a new run reports this itself.
                is_known = False
            else:
                is_known = True
            yield is_known

    @property
    def has_step(self) -> bool:
        """Whether the step is described. Of a runner that is not guarded, only the learning rates are."""
        return self._traced is not None

    def description(self) -> Description:
        settings = self._part.settings | self.held.settings | self._at_start
        return Description(settings, self._part.environment, is_partial=self._traced is None)

    def differences_from(self, saved: Description, values: SavedValues) -> list[Difference]:
        """Returns the differences, but for variables that hold the checkpoint's values, as after a load from it."""
        now = self.description()
        now.settings.update({n: make() for n, make in self._part.on_request.items() if n in saved.settings})

        found = []
        for each in description.differences(saved, now):
            if each.before and self._is_as_saved(each.name, values):
                self.held.settings[each.name] = each.before
            else:
                found.append(each)
        return found

    def _is_as_saved(self, name: str, values: SavedValues) -> bool:
        is_of_a_new_optimizer = name.startswith("optimizer") and not self._updates
        if name not in self.held.asked or name in self.held.remembered or is_of_a_new_optimizer:
            return False
        return values.include(self.held.asked[name], name.rpartition("/")[2].strip("_"))

    def is_trained_beyond(self, step: int, saved: Description, values: SavedValues) -> bool:
        """Returns whether the model has learnt something that a restore of this checkpoint would lose."""
        if self._trained.have_changed_since_left(values):
            return True
        if (
            self._traced is None
            or UPDATES_AT_START not in saved.settings
            or self._trained.are_saved_somewhere()
        ):
            return False
        # A model from a file is known only by its optimizer's count.
        updates_per_step = max(1, len(self._traced.calls))
        return self._updates > int(saved.settings[UPDATES_AT_START].text) + step * updates_per_step

    def forget_the_old_run(self) -> None:
        self._trained.forget()
        self.held.forget()
        self.look()

    def note_left(self) -> None:
        """Notes what a call that has restored or trained leaves in the variables, whether or not it has failed."""
        for values in self._part.values:
            values.note_state()
        try:
            self.held.note_left()
            self._trained.note_left()
        except tf.errors.OpError:  # They were on a device or a server that has gone.
            self._trained.forget()
