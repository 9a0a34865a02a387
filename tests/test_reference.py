"""The reference lists every public name, and the examples in their docstrings run."""

import doctest
import inspect
import os
import pathlib
import pkgutil
import re

import tensorflow as tf

import stationkeep as sk
from tests import toy
from tests.faults.children import exit_code, start

PAGE = pathlib.Path(__file__).parent.parent / "docs/api.md"
MODULES = (sk.actions, sk.optimization, sk.distribute, sk.utils, sk)
NAMES = {name: getattr(module, name) for module in MODULES for name in module.__all__}
PUBLIC = {name: item for name, item in NAMES.items() if not inspect.ismodule(item)}

WITHOUT_AN_EXAMPLE = {
    # Interfaces, options and parts, which the example of the name that uses them shows.
    *("AbstractEvaluator", "AbstractTrainer", "StandardEvaluatorOptions", "StandardTrainerOptions"),
    *("SummaryManagerInterface", "LoopFnWithSummaries", "ExportReport", "Result", "Run"),
    *("logical_device", "psum", "pmean", "gpu_devices", "tpu_devices"),
    # These need a cluster, a cloud or tensorflow-model-optimization.
    *("configure_cluster", "SaveCheckpointIfPreempted", "PruningAction"),
}


def examples(name):
    """The language and the code of each block in the docstrings of a name and of its own members."""
    item = PUBLIC[name]
    members = [each for key, each in vars(item).items() if key[0] != "_"] if inspect.isclass(item) else []
    text = "\n".join(inspect.cleandoc(each.__doc__ or "") for each in [item, *members])
    blocks = re.findall(r"(?ms)^```(python|pycon)\n(.*?)^```$", text)
    assert text.count(">>>") == sum(code.count(">>>") for _, code in blocks), f"Fence the example of {name}."
    return blocks


def test_the_page_lists_each_public_name_once():
    listed = [pkgutil.resolve_name(path) for path in re.findall(r"(?m)^::: (\S+)$", PAGE.read_text("utf-8"))]
    assert {name: listed.count(item) for name, item in PUBLIC.items()} == dict.fromkeys(PUBLIC, 1)
    assert len(listed) == len(PUBLIC)


def test_each_main_name_has_an_example():
    assert {name for name in PUBLIC if not examples(name)} == WITHOUT_AN_EXAMPLE


def test_no_doctest_of_the_package_is_left_out():
    sources = pathlib.Path(sk.__file__).parent.rglob("*.py")
    written = sum(path.read_text("utf-8").count(">>>") for path in sources)
    assert written == sum(code.count(">>>") for name in PUBLIC for _, code in examples(name))


def given(keras, name, code):
    """What an example takes for granted. One that trains gets a model of its own, and leaves the run's alone."""
    if code.startswith("trainer."):
        trainer = toy.trainer(keras, f"runs/{name}", checkpoint_interval=1000, steps_per_loop=500)
        return {"trainer": trainer, "model": trainer.model}
    if "model.evaluate(validation" in code:
        model = toy.model(keras)
        model.compile(loss="sparse_categorical_crossentropy", metrics=["accuracy"])
        return {"model": model}
    if re.search(r"CustomLoop\(|Controller\(", code):
        return {"model": toy.model(keras), "optimizer": keras.optimizers.Adam()}
    return {}


def run_examples(directory, language):
    os.chdir(directory)
    sk.distribute.use_cpu_devices(4)
    keras = toy.KERAS["keras3"]
    names = {"__name__": __name__, "sk": sk, "keras": keras, "tf": tf, "os": os}
    names |= {name: NAMES[name] for name in ("actions", "distribute", "optimization", "utils")}
    blocks = [(name, code) for name in PUBLIC for kind, code in examples(name) if kind == language]
    if language == "pycon":
        for name, code in blocks:
            example = doctest.DocTestParser().get_doctest(code, names | NAMES, name, None, 0)
            assert doctest.DocTestRunner().run(example).failed == 0
        return
    finished = toy.trainer(keras, "runs/mlp", checkpoint_interval=1000, steps_per_loop=100)
    finished.add_action(sk.actions.ExportBest("accuracy", "max"))
    finished.add_action(sk.actions.PostHocSnapshots(100))
    finished.fit(1000)
    names |= {"model": finished.model, "optimizer": finished.optimizer, "loss": finished.loss}
    names |= {"train": toy.train_data(), "validation": toy.eval_data()}
    for index, (name, code) in enumerate(blocks):
        # One that makes a trainer of its own is another experiment.
        code = code.replace("runs/mlp", f"runs/{name}") if "Trainer(" in code else code
        # AutoGraph reads a function's source from its file.
        (path := directory / f"{name}_{index}.py").write_text(code, encoding="utf-8")
        exec(compile(code, str(path), "exec"), names | given(keras, name, code))


def test_the_scripts_run(tmp_path):
    assert exit_code(start(run_examples, tmp_path, "python")) == 0


def test_the_doctests_print_what_they_show(tmp_path):
    assert exit_code(start(run_examples, tmp_path, "pycon")) == 0


def test_what_an_action_can_use_is_described():
    """The reference leaves out a member that has no docstring."""
    for owner in (sk.Action, sk.actions.Run, sk.optimization.Update, sk.CustomLoop):
        members = {name: each for name, each in vars(owner).items() if hasattr(each, "__get__")}
        assert [name for name, each in members.items() if name[0] != "_" and not each.__doc__] == []
