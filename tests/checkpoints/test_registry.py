"""The registry of state saves, restores and undoes its parts by what each has declared."""

from stationkeep.checkpoints.extras import Extras
from stationkeep.checkpoints.registry import Saveable, Stage, StateRegistry


class Number(Saveable):
    def __init__(self, key, is_carried=False):
        self.key, self.value, self.is_carried = key, 0, is_carried

    def save_to(self, extras):
        extras.values[self.key] = self.value

    def restore_from(self, extras):
        self.value = extras.values[self.key]

    def carried(self):
        return self.value if self.is_carried else None

    def set_carried(self, carried):
        self.value = carried


def registry_of(**stages):
    registry, parts = StateRegistry(), [Number(name, name == "tries") for name in stages]
    for part in parts:
        registry.register(part.key, part, stages[part.key])
    return registry, parts


def advance(parts):
    for part in parts:
        part.value += 1


def test_a_snapshot_undoes_what_its_stage_changes_and_nothing_else():
    registry, parts = registry_of(weights=Stage.ANY, data=Stage.STEPS, epoch=Stage.EVALUATION)
    put_back = registry.snapshot(Stage.STEPS)
    advance(parts)
    put_back()
    assert [part.value for part in parts] == [0, 0, 1]


def test_a_checkpoint_has_every_part_and_an_evaluation_restores_only_its_own():
    registry, parts = registry_of(weights=Stage.ANY, data=Stage.STEPS, tables=Stage.NONE)
    registry.save_to(extras := Extras())
    advance(parts)
    registry.restore_from(extras, training=False)
    assert [part.value for part in parts] == [0, 1, 1]
    registry.restore_from(extras)
    assert [part.value for part in parts] == [0, 0, 0]


def test_what_is_carried_survives_a_restore():
    registry, parts = registry_of(weights=Stage.ANY, tries=Stage.ANY)
    registry.save_to(extras := Extras())
    advance(parts)
    carried = registry.carried()
    registry.restore_from(extras)
    registry.set_carried(carried)
    assert (carried, [part.value for part in parts]) == ({"tries": 1}, [0, 1])
