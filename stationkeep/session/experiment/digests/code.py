"""Finds what a Python function computes, reads and changes. It uses bytecode, as the source may be gone or edited."""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import inspect
import itertools
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

# A variable's name, then the attributes and constant keys that lead from it, as in ("self", "config", "rate").
Chain = tuple[Any, ...]
UNKNOWN = object()

# These packages may be on the path without being installed.
_FRAMEWORKS = ("stationkeep", "tensorflow", "keras", "tf_keras", "orbit", "official")
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\](?P<name>\w+)")
_WRAPPERS = 8
# These instructions depend only on the layout of the source.
_LAYOUT = ("NOP", "RESUME", "EXTENDED_ARG", "CACHE")
_PRINTS = re.compile(r"print|_*(log|logger|logging|warnings)", re.IGNORECASE)
_MUTATORS = {"append", "appendleft", "extend", "add", "update", "insert", "setdefault"}
_MUTATORS |= {"pop", "popleft", "remove", "discard", "clear"}
# The methods that a run calls, of a layer, loss, optimizer, trainer, callback, action or `Sequence`.
_ENTRY_POINTS = re.compile(
    r"__(call|getitem|len|iter|next)__|num_batches|call|(on|before|after)_\w+|begin|end"
    r"|train_step|test_step|compute_loss|update_step|apply(_gradients)?|_resource_apply_\w+"
)


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:16]


@functools.cache
def library_of(filename: str) -> str | None:
    """Returns the name of the installed package that a file belongs to, or None for the user's own code."""
    for name in _FRAMEWORKS:
        home = os.path.dirname(getattr(sys.modules.get(name), "__file__", None) or "")
        if home and filename.startswith(os.path.join(home, "")):
            return name
    if installed := _INSTALLED.search(filename):
        return installed["name"]
    return (
        "python" if filename.startswith(("<frozen", os.path.join(sysconfig.get_path("stdlib"), ""))) else None
    )


def is_users(function: Any) -> bool:
    return inspect.isfunction(function) and library_of(function.__code__.co_filename) is None


def looks_like_a_path(text: str) -> bool:
    return bool(re.search(r"\w", text) and re.search(r"/|^[A-Za-z]:\\", text)) and "\n" not in text


@dataclasses.dataclass
class Code:
    """What the bytecode of a function shows, including the functions and comprehensions inside it.

    Attributes:
        steps: Its instructions, without comments, local names, paths, or statements that print.
        numbers, strings: Its literals.
        reads, stores: The chains that it loads, and those that it assigns or changes in place.
        overwrites: The attributes that it assigns without having read them, so that their first value is not used.
        global_names: The variable names that are global, among those that start a chain.
    """

    steps: list[Any] = dataclasses.field(default_factory=list)
    numbers: list[Any] = dataclasses.field(default_factory=list)
    strings: list[str] = dataclasses.field(default_factory=list)
    reads: list[Chain] = dataclasses.field(default_factory=list)
    stores: list[Chain] = dataclasses.field(default_factory=list)
    overwrites: list[Chain] = dataclasses.field(default_factory=list)
    global_names: set[str] = dataclasses.field(default_factory=set)

    def changes(self, chain: Chain) -> bool:
        return any(chain[: len(stored)] == stored for stored in self.stores)


@functools.lru_cache(maxsize=4096)
def read_code(code: types.CodeType) -> Code:
    found = Code()
    _take_in(code, found)
    return found


def _take_in(code: types.CodeType, found: Code) -> None:
    instructions = list(_without_printing(code))
    local_names: dict[Any, int] = {}
    for index, each in enumerate(instructions):
        value = each.argval
        if inspect.iscode(value):
            _take_in(value, found)
            value = None
        elif each.opcode in dis.hasconst:
            value = _literal(value, found)
        elif each.opcode in dis.hasjrel + dis.hasjabs:
            value = sum(other.offset < each.argval for other in instructions)
        elif each.opcode in dis.haslocal + dis.hasfree:
            value = local_names.setdefault(value, len(local_names))
        found.steps.append((each.opname, value))
        _note_use(instructions, index, found)


def _without_printing(code: types.CodeType) -> Iterator[dis.Instruction]:
    is_printing, previous = False, ""
    for each in dis.get_instructions(code):
        starts_a_statement = not previous.startswith(("LOAD", "BINARY", "CALL"))
        previous = each.opname
        is_printing |= starts_a_statement and each.opname == "LOAD_GLOBAL" and _starts_printing(code, each)
        if not is_printing and each.opname not in _LAYOUT:
            yield each
        is_printing &= each.opname != "POP_TOP"


def _starts_printing(code: types.CodeType, load: dis.Instruction) -> bool:
    """Returns whether `load` begins a statement that prints or logs.

    The statement has to drop its result, since a name such as `log` may also be the logarithm.
    """
    if not _PRINTS.fullmatch(load.argval):
        return False
    later = (each.opname for each in dis.get_instructions(code) if each.offset > load.offset)
    return next((name for name in later if name.startswith(("POP_TOP", "STORE", "RETURN"))), "") == "POP_TOP"


def _literal(value: Any, found: Code) -> Any:
    if isinstance(value, tuple | frozenset):
        items = value if isinstance(value, tuple) else sorted(value, key=repr)
        return [_literal(item, found) for item in items]
    if isinstance(value, str):
        found.strings.append(value)
        return "a path" if looks_like_a_path(value) else value
    if type(value) in (int, float):
        found.numbers.append(value)
    return repr(value)


def _note_use(instructions: list[dis.Instruction], index: int, found: Code) -> None:
    each = instructions[index]
    if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
        found.global_names.add(each.argval)
    if each.opname in ("STORE_GLOBAL", "STORE_DEREF"):
        found.stores.append((each.argval,))
    elif each.opname in ("STORE_ATTR", "STORE_SUBSCR"):
        owner = _chain_at(instructions, _start_of_target(instructions, index))
        if each.opname == "STORE_ATTR":  # An augmented assignment loads the attribute too.
            is_augmented = _is_augmented(instructions, index) and owner[-1:] == (each.argval,)
            target = owner if is_augmented else (*(owner or [None]), each.argval)
            found.stores.append(target)
            if not any(chain[: len(target)] == target for chain in found.reads):
                found.overwrites.append(target)
        elif owner:
            found.stores.append(owner)
    elif chain := _chain_at(instructions, index):
        found.reads.append(chain)
        if len(chain) > 1 and chain[-1] in _MUTATORS:
            found.stores.append(chain[:-1])
        if isinstance(each.argval, tuple) and each.opname.startswith("LOAD"):  # It loads two variables.
            found.reads.append(each.argval[:1])
    elif each.opname in ("LOAD_ATTR", "LOAD_METHOD") and not any(each.argval in c for c in found.reads[-1:]):
        found.reads.append((None, each.argval))  # No chain leads to the attribute's owner.


def _is_augmented(instructions: list[dis.Instruction], store: int) -> bool:
    return instructions[store - 1].opname.startswith(("SWAP", "ROT_"))


def _start_of_target(instructions: list[dis.Instruction], store: int) -> int:
    """Returns the index of the instruction that starts loading the object which a store assigns into."""
    depth = 1 + (instructions[store].opname == "STORE_SUBSCR") + _is_augmented(instructions, store)
    for index in reversed(range(store)):
        each = instructions[index]
        depth -= dis.stack_effect(each.opcode, each.arg, jump=False)
        if depth <= 0:
            return index
    return store


def _chain_at(instructions: list[dis.Instruction], index: int) -> Chain:
    """Returns the chain that starts at `index`, which is empty unless that instruction loads a variable."""
    first = instructions[index]
    if not re.search(r"LOAD_(GLOBAL|DEREF|FAST)", first.opname):
        return ()
    chain = [first.argval[-1] if isinstance(first.argval, tuple) else first.argval]
    rest = [each for each in instructions[index + 1 : index + 24] if each.opname != "PUSH_NULL"]
    for each, following in itertools.pairwise(rest):
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(each.argval)
        elif each.opname == "LOAD_CONST" and isinstance(each.argval, str) and chain[-1] == "get":
            return (*chain[:-1], each.argval)
        elif each.opname == "LOAD_CONST" and following.opname == "BINARY_SUBSCR" and type(each.argval) is str:
            chain.append(each.argval)
        elif each.opname not in ("BINARY_SUBSCR", "COPY", "DUP_TOP"):
            break
    return tuple(chain)


@dataclasses.dataclass
class Call:
    """A function, with the values of the local names that are known before it runs."""

    code: types.CodeType
    global_values: dict[str, Any]
    local_values: dict[str, Any]
    # The name that a method has for its object.
    self_name: str | None = None

    @classmethod
    def of(cls, function: Any, owner: Any = None) -> "Call":
        code = function.__code__
        arguments = code.co_varnames[: code.co_argcount]
        values = dict(zip(arguments[::-1], (function.__defaults__ or ())[::-1], strict=False))
        values |= function.__kwdefaults__ or {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell has no value yet.
                values[name] = cell.cell_contents
        self_name = arguments[0] if owner is not None and arguments else None
        if self_name:
            values[self_name] = owner
        return cls(code, function.__globals__, values, self_name)

    @classmethod
    def of_generator(cls, generator: Any) -> "Call":
        """Returns the call behind a generator.

        Once the generator has started, only its arguments and its closure count. Its other locals are its position.
        """
        code, frame = generator.gi_code, generator.gi_frame
        given = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars}
        is_new = inspect.getgeneratorstate(generator) == inspect.GEN_CREATED
        values = {name: value for name, value in frame.f_locals.items() if is_new or name in given}
        return cls(code, frame.f_globals, values, "self" if "self" in values else None)

    def resolve(self, chain: Chain) -> tuple[Chain, Any]:
        """Follows a chain as far as it leads through plain containers, and returns that part and its value."""
        is_global = chain[0] in read_code(self.code).global_names
        value = (self.global_values if is_global else self.local_values).get(chain[0], UNKNOWN)
        for length, step in enumerate(chain[1:], 1):
            if value is UNKNOWN or (member := _member(value, step)) is _WHOLE:
                return chain[:length], value
            value = member
        return chain, value


_WHOLE = object()


def _member(holder: Any, name: str) -> Any:
    """Returns an attribute or item without running a property, or `_WHOLE` if `holder` counts as one value."""
    if isinstance(holder, dict) and not hasattr(dict, name):
        return holder.get(name, UNKNOWN)
    if inspect.ismodule(holder):
        is_own = getattr(holder, "__file__", None) and library_of(str(holder.__file__)) is None
        return vars(holder).get(name, UNKNOWN) if is_own else UNKNOWN
    if hasattr(type(holder), "shape") or not (hasattr(holder, "__dict__") or hasattr(holder, "_fields")):
        return _WHOLE
    member = inspect.getattr_static(holder, name, UNKNOWN)
    is_inherited = name not in getattr(holder, "__dict__", ()) or inspect.isclass(holder)
    function = unwrapped(member.fget if isinstance(member, property) else member)
    if is_inherited and inspect.isfunction(function):
        if not is_users(function):
            return _WHOLE
        return function if isinstance(member, staticmethod) else types.MethodType(function, holder)
    if member is UNKNOWN or hasattr(holder, "_fields"):  # Flags and configs answer through `__getattr__`.
        with contextlib.suppress(Exception):
            return getattr(holder, name)
    return member


def unwrapped(function: Any) -> Any:
    """Returns the function inside a `tf.function`, a static or class method, or a library's decorator."""
    if isinstance(function, staticmethod | classmethod):
        function = function.__func__
    if type(function).__module__.startswith("tensorflow.") and hasattr(function, "python_function"):
        function = function.python_function
    return inspect.unwrap(function, stop=is_users) if inspect.isfunction(function) else function


def entry_points(item: Any) -> Iterator[tuple[str, Any]]:
    """Yields the name and function of each method that a run calls, including overridden methods."""
    for cls in type(item).__mro__:
        for name, member in vars(cls).items():
            if _ENTRY_POINTS.fullmatch(name):
                function = unwrapped(member.fget if isinstance(member, property) else member)
                if inspect.isfunction(function):
                    yield name, function


def users_functions_in(holders: list[Any]) -> list[Any]:
    """Returns the user's callables among `holders`, or else inside the closures that libraries wrap them in."""
    found, seen, level = {}, set(), holders
    for _ in range(_WRAPPERS):
        inner: list[Any] = []
        for item in (each for each in level if id(each) not in seen):
            seen.add(id(item))
            function = unwrapped(getattr(item, "__func__", None) or getattr(item, "func", item))
            if is_users(function) or (callable(item) and any(is_users(f) for _, f in entry_points(item))):
                found[id(item)] = item
            elif inspect.isfunction(item):
                inner += Call.of(item).local_values.values()
            elif type(item).__module__.startswith("tensorflow.") and not hasattr(item, "shape"):
                inner += [each for each in getattr(item, "__dict__", {}).values() if callable(each)]
        level = inner
    return list(found.values())
