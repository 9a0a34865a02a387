"""Reads the warnings and errors out of the package's source, without importing it."""

import ast
import dataclasses
import itertools
import pathlib
import re

PACKAGE = pathlib.Path(__file__).parent.parent / "stationkeep"
# It stands for what is filled in when the message is given.
GAP = "…"
_WARNS = re.compile(r"_?(warn|alert|warn_of_resumes)")
_SCOPES = (ast.Module, ast.FunctionDef)


@dataclasses.dataclass(frozen=True)
class Message:
    file: str
    text: str
    expression: str
    rejects_an_argument: bool


def _modules(package):
    for path in sorted(package.rglob("*.py")):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        for parent in ast.walk(tree):
            for child in ast.iter_child_nodes(parent):
                child.parent = parent
        yield path.relative_to(package).as_posix(), tree


def _around(node):
    while node := getattr(node, "parent", None):
        yield node


def _name(node):
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _values_of(name):
    """What the nearest scope that has this variable assigns to it."""
    for scope in (each for each in _around(name) if isinstance(each, _SCOPES)):
        nodes = scope.body if isinstance(scope, ast.Module) else ast.walk(scope)
        found = [n.value for n in nodes if isinstance(n, ast.Assign) and _name(n.targets[0]) == name.id]
        if found:
            return [value for value in found if value not in _around(name)]
    return []


def _texts(node):
    """Each text that an expression can have."""
    match node:
        case ast.Constant(value=str(text)):
            return [text]
        case ast.JoinedStr(values=parts):
            # What follows the opening is detail, whose variants are one message.
            first, rest = parts[:1], [_texts(p) if isinstance(p, ast.Constant) else [GAP] for p in parts[1:]]
            return ["".join(each) for each in itertools.product(*map(_texts, first), *rest)]
        case ast.BinOp(op=ast.Add()):
            return [left + right for left in _texts(node.left) for right in _texts(node.right)]
        case ast.IfExp():
            return _texts(node.body) + _texts(node.orelse)
        case ast.FormattedValue(value=inner):
            return [text if " " in text else GAP for text in _texts(inner)]
        case ast.Call(func=ast.Attribute(attr="format" | "rstrip", value=inner)):
            return [re.sub(r"{\w*}", GAP, text) for text in _texts(inner)]
        case ast.Name():
            return [text for value in _values_of(node) for text in _texts(value)] or [GAP]
    return [GAP]


def _rejects_an_argument(call, text):
    """A ValueError or TypeError that shows what it received, or whose condition reads one parameter and no more."""
    if _name(call.func) not in ("ValueError", "TypeError"):
        return False
    if re.search(r"Received|^`[^`]+` must ", text):
        return True
    function = next((each for each in _around(call) if isinstance(each, ast.FunctionDef)), None)
    # A helper's parameter may hold anything, such as what was read from a checkpoint.
    if function is None or (function.name.startswith("_") and function.name != "__init__"):
        return False
    parameters = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)} - {"self"}
    conditions = [each.test for each in _around(call) if isinstance(each, ast.If)]
    read = {each.id for test in conditions for each in ast.walk(test) if isinstance(each, ast.Name)}
    read -= {"isinstance", "callable", "len", "str", "int"}
    return len(read) == 1 and read <= parameters and f"`{min(read)}`" in text


def _message_of(call, errors):
    """The argument that is the message, if this call warns, makes an error or prints to stderr."""
    name = _name(call.func)
    owner = next((each.name for each in _around(call) if isinstance(each, ast.ClassDef)), None)
    if name.endswith("Error") or name in errors or (name == "__init__" and owner in errors):
        is_numbered = ast.unparse(call.args[0]).startswith("errno.")
        return call.args[1 if is_numbered else -1]
    is_printed = name == "print" and any(_name(each.value) == "stderr" for each in call.keywords)
    is_said = name == "_say" and "sys.stderr" in ast.unparse(list(_around(call))[-1])
    return call.args[0] if _WARNS.fullmatch(name) or is_printed or is_said else None


def read(package=PACKAGE):
    """Returns the messages, and the text of every string that is no docstring."""
    modules, messages, strings = dict(_modules(package)), set(), set()
    errors = {
        node.name
        for tree in modules.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
        and any(re.search("Error$|^Exception$", _name(b)) for b in node.bases)
    }
    for file, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant | ast.JoinedStr) and not isinstance(node.parent, ast.Expr):
                strings.update(_texts(node))
            elif isinstance(node, ast.Call) and node.args and (argument := _message_of(node, errors)):
                for text in _texts(argument):
                    messages.add(Message(file, text, ast.unparse(argument), _rejects_an_argument(node, text)))
    return messages, strings | {message.text for message in messages}
