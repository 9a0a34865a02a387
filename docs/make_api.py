"""Writes api.md from the docstrings of the public names."""

import inspect
import pathlib
import re

import stationkeep

MODULES = [
    "stationkeep",
    *(f"stationkeep.{name}" for name in ("actions", "optimization", "distribute", "utils")),
]
PAGE = pathlib.Path(__file__).with_name("api.md")


def exported(module_name):
    """A module's public classes and functions, by name."""
    module = (
        stationkeep if module_name == "stationkeep" else getattr(stationkeep, module_name.partition(".")[2])
    )
    items = {name: getattr(module, name) for name in sorted(module.__all__)}
    return {name: item for name, item in items.items() if not inspect.ismodule(item)}


def members(item):
    """The public methods and properties that this package gives a class. Only `Action` lists the hooks."""
    bases = item.__mro__ if inspect.isclass(item) else ()
    hooks = vars(stationkeep.Action) if stationkeep.Action in bases[1:] else ()
    return {
        name: getattr(item, name)
        for base in reversed(bases)
        if base.__module__.startswith("stationkeep")
        for name, member in vars(base).items()
        if hasattr(member, "__get__") and not name.startswith("_") and name not in hooks
    }


def signature(item):
    """Without annotations, whose spelling depends on the versions installed."""
    if not callable(item):
        return ""
    found = inspect.signature(item.__init__ if inspect.isclass(item) else item)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    if inspect.isclass(item) and not getattr(item.__init__, "__module__", "").startswith("stationkeep"):
        parameters = []
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def markdown(docstring):
    """Turns the sections of a docstring into lists, and fences its doctests."""
    text = re.sub(r"(?m)^(>>> .*(?:\n.+)*)", r"```pycon\n\1\n```", inspect.cleandoc(docstring or ""))

    def listed(section):
        body = re.sub(r"\n {8,}", " ", section[2])
        body = re.sub(r"(?m)^ {4}([\w*]+): ", r"- `\1`: ", body)
        return f"{section[1]}:\n" + re.sub(r"(?m)^ {4}", "", body)

    return re.sub(r"(?m)^(Args|Attributes|Returns|Raises):((?:\n {4}.*)+)", listed, text)


def page():
    parts, seen = ["# API reference", "`make docs` writes this page from the docstrings."], set()
    for module in MODULES:
        parts.append(f"## `{module}`")
        for name, item in exported(module).items():
            if id(item) in seen:
                continue
            seen.add(id(item))
            parts += [f"### {name}", f"`{name}{signature(item)}`", markdown(item.__doc__)]
            for member_name, member in members(item).items():
                parts += [f"**`{name}.{member_name}{signature(member)}`**", markdown(member.__doc__)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
