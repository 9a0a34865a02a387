"""Hand-written run directories, for what a real run would take long to produce."""

import json
import math
import random

from stationkeep import cli


def event(kind, step, **fields):
    return {"step": step, "kind": kind, **fields}


def train(step, loss, **metrics):
    return event("train", step, metrics={"training_loss": loss, **metrics})


def evaluation(step, loss, **metrics):
    return event("eval", step, metrics={"validation_loss": loss, **metrics})


def write_run(path, events):
    path.mkdir(parents=True, exist_ok=True)
    lines = [json.dumps({"time": 1e9 + i, **each}, separators=(",", ":")) for i, each in enumerate(events)]
    (path / "events.jsonl").write_text("".join(f"{line}\n" for line in lines))
    return path


def write_sweep(path, scores, **fields):
    results = [{"sigma_rel": width, "value": value, "fit_error": 0.01} for width, value in scores.items()]
    sweep = {"format": 1, "step": 40, "metric": "accuracy", "mode": "max", "results": results, **fields}
    (path / "posthoc_sweep.json").write_text(json.dumps(sweep))


def inspected(capsys, path, *flags, status=0):
    capsys.readouterr()
    assert cli.main(["inspect", str(path), "--json", *flags]) == status
    return json.loads(capsys.readouterr().out, parse_constant=not_strict)


def not_strict(constant):
    raise AssertionError(f"{constant} is not JSON")


# A skip, a rollback past the best evaluation, a kill and a resume.
EVENTFUL = [
    event("start", 0, target=40),
    train(10, 1.0, learning_rate=0.1, sparsity=0.0),
    evaluation(10, 0.9),
    event("skip", 20, count=2),
    train(20, 0.5, learning_rate=0.1, sparsity=0.2),
    evaluation(20, 0.1),
    train(30, "NaN"),
    event("rollback", 30, to_step=10, reason="the loss is nan"),
    train(20, 0.7, learning_rate=0.05, sparsity=0.2),
    evaluation(20, 0.6),
    train(30, 0.65),
    event("save", 20, path="/elsewhere/ckpt-20"),
    event("start", 20, target=40),
    event("restore", 20, path="/elsewhere/ckpt-20"),
    train(30, 0.6, learning_rate=0.05, sparsity=0.4),
    train(40, 0.4, learning_rate=0.05, sparsity=0.5),
    evaluation(40, 0.8),
    event("end", 40, outcome="completed", reason=None),
]


def long_run(steps, *, every, is_troubled):
    """A noisy, falling loss. The troubles are skipped steps, a divergence with its rollback, and a kill."""
    choose, part = random.Random(0), steps // 20

    def stretch(first, last, blow_up=0):
        for step in range(first * part + every, last * part + 1, every):
            loss = 0.25 + 2 / (1 + 40 * step / steps)
            noisy = (
                loss * choose.lognormvariate(0, 0.3 / every**0.25) * math.exp(blow_up * (step / part - first))
            )
            rate = 5e-4 * (1 + math.cos(math.pi * step / steps))
            if is_troubled and step % (steps // 10) == 3 * every:
                yield event("diagnosis", step, cause="input", where="0", rows=[17], value="NaN", after="skip")
                yield event("skip", step, count=1)
            yield train(step, noisy, accuracy=math.exp(-noisy / 2), learning_rate=rate)
            if step % part == 0:
                yield evaluation(step, loss * 1.15, accuracy=math.exp(-loss * 0.6))
                norms = {f"block_{i}/dense": {"gradient_norm": noisy * 2.0**-i} for i in range(6)}
                yield event("layer_stats", step, layers=norms)

    events = [event("start", 0, target=steps), *stretch(0, 11)]
    if is_troubled:
        events += stretch(11, 12, blow_up=8)
        events.append(event("rollback", 12 * part, to_step=11 * part, reason="the weights are ruined"))
        events += stretch(11, 16)
        events += [
            event("start", 15 * part, target=steps),
            event("restore", 15 * part, path=f"ckpt-{15 * part}"),
        ]
    events += stretch(15 if is_troubled else 11, 20)
    return [*events, event("end", steps, outcome="completed", reason=None)]
