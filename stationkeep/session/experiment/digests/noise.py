"""Recognizes the names and values that differ between two runs of one script, or do not affect its result."""

import numbers
import re
import time
from typing import Any

# Names that end in `_key` or `_token` but are not secrets: a tokenizer's special tokens, and the keys of a batch.
_NO_SECRETS = (
    r"mask|oov|pad(ding)?|unk(nown)?|[bes]os|sep|cls|start|end|stop|blank|special|class"
    r"|(label|target|input|output|feature|image|text|weight|sort)s?"
)
_EVERYWHERE = (
    # What a run hands to callbacks and actions, and bookkeeping.
    r"__\w+__|params|run|state|name|module|registered_name|build_config|shared_object_id|is_legacy_optimizer"
    # What decides only the speed and the verbosity of a run.
    r"|verbos\w+|quiet|silent|debug|progress\w*|logger|jit_compile"
    r"|\w*(workers?|threads?)|use_multiprocessing|max_queue_size|prefetch\w*|\w*parallel\w*|cycle_length"
    r"|pid|host(name)?|(run|job)_?(id|name)|uuid"
    # A run that has used up its rollbacks may be resumed with more, just as with more epochs.
    r"|\w*max_trials"
    # What must not reach a log.
    rf"|(?!_*(\w*_)?({_NO_SECRETS})_(key|token)$)(\w*_)?(key|token|secret|password|credentials)"
)
# The model and the optimizer are described by themselves, and a restore overwrites what an initializer has made.
_IN_CODE = (
    r"model|layers|\w*initializer|vocabulary|idf_weights|bin_boundaries"
    r"|(\w*_)?(dir|directory|path|file|filename|filepath)"
)
# How long a run lasts, and where it writes.
_IN_DATA = (
    r"model|((n|num|max|total|train)_)?(epochs|steps)"
    r"|(\w*_)?(logs?|cache|out|output|save_to|tmp|temp|checkpoint|ckpt|model|run)_?(dir|directory|folder|path|file)"
)
_IGNORED = {
    is_data: re.compile(rf"_*({_EVERYWHERE}|{own})", re.IGNORECASE)
    for is_data, own in ((False, _IN_CODE), (True, _IN_DATA))
}
_TIME_STAMP = re.compile(r"\d{8}|\d{4}-\d\d-\d\d|\d\d:\d\d:\d\d")
# People type small seeds. A seed from a generator or a clock is almost never below this.
_LARGEST_TYPED_SEED = 9999
_WEEK, _YEAR = 7 * 86400, 365 * 86400


def is_ignored_name(name: Any, *, in_data: bool) -> bool:
    return isinstance(name, str) and bool(_IGNORED[in_data].fullmatch(name))


def is_typed_seed(seed: Any) -> bool:
    return isinstance(seed, numbers.Integral) and 0 <= int(seed) <= _LARGEST_TYPED_SEED


def is_noise(name: str, value: Any) -> bool:
    """Returns whether a single value is a seed that was drawn, or a reading of a clock."""
    if isinstance(value, str):
        return bool(_TIME_STAMP.search(value))
    if re.search(r"(seed|random_state)[^/]*$", name, re.IGNORECASE):
        return not is_typed_seed(value)
    if not isinstance(value, numbers.Real):
        return False
    number = float(value)
    if not 10 < abs(number) < 1e20:
        return False
    is_typed = len(repr(value).strip("0.")) < 7
    is_date = any(abs(number / unit - time.time()) < _YEAR for unit in (1, 1e3, 1e9))
    return not is_typed and (is_date or (number % 1 != 0 and abs(number - time.monotonic()) < _WEEK))
