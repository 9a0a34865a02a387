"""Keeps docs/troubleshooting.md in step with the messages in the source. It needs no TensorFlow."""

import functools
import re

import pytest

from tests import messages
from tests.messages import GAP

PAGE = messages.PACKAGE.parent / "docs/troubleshooting.md"
QUOTES = re.findall("“(.*?)”", PAGE.read_text(encoding="utf-8"))
MESSAGES, STRINGS = messages.read()
# A quote that fits more messages than this would cover new ones that nobody has explained.
MOST_FITS = 4

# These only pass on the text of another message or of a library's error, or a path.
PASSED_ON = {
    ("_compat/optimizer_wrapper.py", "name"),
    ("_compat/tracing.py", "inner"),
    ("actions/run.py", "message"),
    ("checkpoints/weights.py", "message"),
    ("distribute/team.py", r"'\n'.join(failures)"),
    ("reporting/run_log.py", "message"),
    ("reporting/run_log.py", "values.printable(message)"),
    ("session/experiment/experiment.py", "message"),
    ("storage/uploads.py", "self._cause"),
    ("storage/lease.py", "self._directory"),
    ("storage/lock.py", "directory"),
}
AN_ERRORS_TEXT = re.compile(r"str\(error\).*|error\.message|f'stationkeep: .*")
# These are put together elsewhere, so a quote stands for each.
COMPOSED = {
    ("actions/structured.py", "' '.join([problem, *notes])"): "finds no channel to prune",
    ("actions/structured.py", "' '.join(notes)"): "Some channels stay because they are joined to",
    ("optimization/shrinking.py", "' '.join(notes)"): "Channels whose kernel is zero had to stay",
    ("session/experiment/experiment.py", "messages.refusal"): "holds another experiment than this call's",
    ("trainers/custom_loop/loop.py", "self._why_not_now"): "was called outside its `with` block",
}
# The product catches these itself, or they end an iteration.
NEVER_SEEN = {f"{GAP} cannot be a hard link", "End of sequence"}


@functools.cache
def pattern_of(quote):
    return re.compile(".*".join(map(re.escape, quote.strip(GAP).split(GAP))), re.DOTALL)


def fits(quote, text):
    return pattern_of(quote).search(text) is not None


def is_covered(message):
    if message.rejects_an_argument or message.text in NEVER_SEEN:
        return True
    if (message.file, message.expression) in PASSED_ON or AN_ERRORS_TEXT.fullmatch(message.expression):
        return message.text.removeprefix("stationkeep: ").strip(f"{GAP}: ") == ""
    for (file, start), quote in COMPOSED.items():
        if file == message.file and message.expression.startswith(start):
            return quote in QUOTES
    return any(fits(quote, message.text) for quote in QUOTES)


def test_each_warning_and_error_is_on_the_page():
    missing = sorted(
        f"{each.file}: {each.text} <{each.expression[:40]}>" for each in MESSAGES if not is_covered(each)
    )
    assert not missing, "Add these to docs/troubleshooting.md:\n" + "\n".join(missing)


def test_each_quote_is_still_in_the_source():
    assert [quote for quote in QUOTES if not any(fits(quote, text) for text in STRINGS)] == []


def test_no_quote_is_vague():
    texts = {each.text for each in MESSAGES if not each.rejects_an_argument}
    assert [quote for quote in QUOTES if sum(fits(quote, text) for text in texts) > MOST_FITS] == []


def test_the_exceptions_are_all_needed():
    assert {(each.file, each.expression) for each in MESSAGES} >= PASSED_ON
    assert {each.text for each in MESSAGES} >= NEVER_SEEN


@pytest.mark.parametrize(
    ("code", "needs_an_entry"),
    [
        ('warnings.warn(f"The tide is {size} high.")', True),
        ('text = "The tide is high."; self.run.log.warn(text)', True),
        ("self._warn(describe(size))", True),
        ('print("The tide is high.", file=sys.stderr)', True),
        ('raise RuntimeError(f"The tide is high. Received: {size}")', True),
        ('if size > self.tide: raise ValueError("`size` is above the tide.")', True),
        ('if size < 0: raise ValueError("`size` is negative.")', False),
        ('raise TypeError(f"Give a number. Received: {size}")', False),
    ],
)
def test_a_new_message_is_noticed(tmp_path, code, needs_an_entry):
    (tmp_path / "new.py").write_text(f"def measure(self, size):\n    {code}\n")
    [message], _ = messages.read(tmp_path)
    assert is_covered(message) != needs_an_entry
