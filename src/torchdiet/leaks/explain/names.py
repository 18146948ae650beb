"""Write a path of references as the user would write it: `trainer.meter.total`."""

import collections
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchdiet._torch_private.autograd_graph import autograd_links
from torchdiet._torch_private.module_tables import ATTRIBUTE_TABLES
from torchdiet.leaks.explain import introspection
from torchdiet.leaks.explain.heap import Scope
from torchdiet.leaks.explain.introspection import attributes_of, class_name, is_a, slots_of


class Name(NamedTuple):
    """An expression and a description of its first word: ("history", "a local of `train`")."""

    text: str
    where: str


def _format_key(key: object) -> str:
    if type(key) is tuple:
        return f"({', '.join(map(_format_key, key))}{',' * (len(key) == 1)})"
    if key is None or any(type(key) is plain for plain in (str, int, float, bool, bytes)):
        return repr(key)
    return f"<{class_name(type(key))}>"


def _format_attribute(name: object) -> str:
    if type(name) is str and name.isidentifier():
        return f".{name}"
    return f"[{name}]" if type(name) is str and name.isdigit() else f"[{_format_key(name)}]"


def _keys_to(child: object, table: dict[Any, Any]) -> list[Any]:
    return [key for key, value in list(dict.items(table)) if value is child]


def _accessor(parent: Any, child: Any) -> str | None:
    """What to write after `parent` to get `child`, such as ".total" or "[3]"."""
    if is_a(parent, dict) and (keys := _keys_to(child, parent)):
        return f"[{_format_key(keys[0])}]"
    sequence: Any
    for sequence in (list, tuple, collections.deque):
        if is_a(parent, sequence):
            items = list(sequence.__iter__(parent))
            fields = introspection.class_dict(type(parent)).get("_fields")  # of a named tuple
            for at, item in enumerate(items):
                if item is child and type(fields) is tuple and len(fields) == len(items):
                    return _format_attribute(fields[at])
                if item is child:
                    return "[-1]" if at == len(items) - 1 > 1 else f"[{at}]"
    if names := _keys_to(child, attributes_of(parent)):
        return _format_attribute(names[0])
    if is_a(parent, Tensor):
        nodes, grad = autograd_links(parent)
        if child is grad or any(child is node for node in nodes):
            return ".grad" if child is grad else ".grad_fn"
    return None


def _variables_in(item: Any) -> tuple[dict[str, Any], str] | None:
    """The variables that a function, a generator or a frame keeps, and a description of them."""
    if is_a(item, types.FunctionType):
        code = item.__code__
        last_arguments = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(last_arguments, reversed(item.__defaults__ or ()), strict=False))
        variables = introspection.closure_of(item) | defaults | (item.__kwdefaults__ or {})
        return variables, f"a variable that `{item.__name__}` keeps between calls"
    frame = item.gi_frame if is_a(item, types.GeneratorType) else item
    if is_a(frame, types.FrameType):
        return introspection.locals_of(frame), f"a local of `{frame.f_code.co_name}`"
    return None


def _extend(name: Name, path: Sequence[Any], at: int) -> tuple[Name, int]:
    """Extend the name of `path[at]` by one word. Also return the position that it then names."""
    parent, child, *further = path[at : at + 4]
    if is_a(parent, Scope):
        keys = _keys_to(child, parent.variables)  # empty if another thread reassigned it
        word = keys[0] if keys and type(keys[0]) is str else f"<{class_name(type(child))}>"
        return Name(parent.prefix + word, parent.where), at + 1
    if is_a(child, type):
        return Name(class_name(child), "a class"), at + 1
    if is_a(parent, types.MethodType) and child is parent.__self__:
        return Name("self", f"the object of the method `{name.text}`"), at + 1
    if kept := _variables_in(parent):
        # A tuple and a closure cell may lie between a function and its variable.
        for distance, value in enumerate([child, *further], 1):
            if keys := _keys_to(value, kept[0]):
                return Name(keys[0], f"{kept[1]}, reached through `{name.text}`"), at + distance

    # Skip an object's own `__dict__`: write `model.total`, and not `model.__dict__["total"]`.
    if is_a(child, dict) and (is_a(parent, type) or child is slots_of(parent).get("__dict__")):
        if not further or not (keys := _keys_to(further[0], child)):
            return name, at + 1
        word, at = _format_attribute(keys[0]), at + 2
    else:
        word, at = _accessor(parent, child) or f" → <{class_name(type(child))}>", at + 1
    # A module's children, parameters and buffers are written as attributes.
    in_table = is_a(parent, nn.Module) and word[1:] in ATTRIBUTE_TABLES and at + 1 < len(path)
    if in_table and (keys := _keys_to(path[at + 1], path[at])):
        word, at = _format_attribute(keys[0]), at + 1
    return name._replace(text=name.text + word), at


def name_of(path: Sequence[Any]) -> Name:
    """Name the last object of a path that starts at a scope.

    A reference that Python has no syntax for is written as an arrow: `context → <list>`.
    """
    name, at = Name(path[0].prefix.rstrip(".") or "the variables themselves", path[0].where), 0
    while at + 1 < len(path):
        name, at = _extend(name, path, at)
        # Nobody calls their model `trainer._data_connector._datahook_selector.model`.
        is_hidden = is_a(path[at], nn.Module) and name.text.count(".") > 1 and "._" in name.text
        if is_hidden and not any(is_a(owner, nn.Module) for owner in path[:at]):
            kind, root = class_name(type(path[at])), name.text.partition("._")[0]
            name = Name("model", f"the `{kind}` inside `{root}`")
    return name._replace(text=name.text.removesuffix(" → <dict>"))  # an object's `__dict__`
