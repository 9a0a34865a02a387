"""Hand-written run directories, for what a real run would take long to produce."""

import json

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
