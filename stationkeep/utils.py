"""Helpers for writing a runner, under the names that `orbit.utils` gives them."""

from stationkeep.reporting import summary_manager
from stationkeep.reporting.summary_manager import SummaryManager, SummaryManagerInterface
from stationkeep.trainers import common
from stationkeep.trainers.common import create_global_step, get_value, make_distributed_dataset
from stationkeep.trainers.controller import epoch_helper, loop_fns
from stationkeep.trainers.controller import optional_summaries as tpu_summaries
from stationkeep.trainers.controller.epoch_helper import EpochHelper
from stationkeep.trainers.controller.loop_fns import (
    LoopFnWithSummaries,
    create_loop_fn,
    create_tf_while_loop_fn,
)
from stationkeep.trainers.controller.optional_summaries import OptionalSummariesFunction

summary_manager_interface = summary_manager

__all__ = [
    "EpochHelper",
    "LoopFnWithSummaries",
    "OptionalSummariesFunction",
    "SummaryManager",
    "SummaryManagerInterface",
    "common",
    "create_global_step",
    "create_loop_fn",
    "create_tf_while_loop_fn",
    "epoch_helper",
    "get_value",
    "loop_fns",
    "make_distributed_dataset",
    "summary_manager",
    "summary_manager_interface",
    "tpu_summaries",
]
