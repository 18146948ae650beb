"""Read objects, frames and modules without running any of their code.

A property, a `__getattr__` or a metaclass could change the program, or make a lazy module import
itself. Even `isinstance` may run such code, because it asks the object for its `__class__`. So
these functions use the descriptors of the built-in types directly.
"""

import contextlib
import inspect
import sys
import types
from typing import Any

_TYPE: Any = vars(type)
_MODULE_DICT: Any = vars(types.ModuleType)["__dict__"]


def is_a(item: object, *kinds: type) -> bool:
    """`isinstance`, without asking the object for its `__class__`."""
    return issubclass(type(item), kinds)


def class_name(cls: type) -> str:
    """The name of a class, whatever its metaclass would say."""
    return _TYPE["__name__"].__get__(cls)


def class_dict(cls: type) -> dict[str, Any]:
    """The `__dict__` of a class, whatever its metaclass would say."""
    return _TYPE["__dict__"].__get__(cls)


def has_method(item: object, name: str) -> bool:
    """Whether the class of an object, or a base of it, defines this name."""
    return any(name in class_dict(cls) for cls in _TYPE["__mro__"].__get__(type(item)))


def slots_of(item: object) -> dict[str, Any]:
    """The values in an object's slots. Its `__dict__`, if any, is under the key "__dict__"."""
    found: dict[str, Any] = {}
    for cls in _TYPE["__mro__"].__get__(type(item)):
        for name, field in class_dict(cls).items():
            if is_a(field, types.MemberDescriptorType) or (
                name == "__dict__" and is_a(field, types.GetSetDescriptorType)
            ):
                with contextlib.suppress(AttributeError, TypeError):  # an empty slot
                    found.setdefault(name, field.__get__(item))
    return found


def attributes_of(item: object) -> dict[Any, Any]:
    """The attributes that an object stores, in its slots or in its `__dict__`."""
    found = slots_of(item)
    if is_a(own := found.pop("__dict__", None), dict):
        found.update(dict.items(own))
    return found


def locals_of(frame: types.FrameType) -> dict[str, Any]:
    """A copy of a frame's local variables. No other copy is left behind on the frame."""
    view = frame.f_locals
    if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # the body of a module or a class
        return dict(view) if type(view) is dict and view is not frame.f_globals else {}
    found = dict(view)
    # Before Python 3.13, `f_locals` is a dict that stays on the frame, where it would keep tensors
    # alive after the function drops them. So empty it, unless a debugger or a caller of `locals()`
    # uses it too. The three expected references are the frame's, `view` and the call's argument.
    if type(view) is dict and frame.f_trace is None and sys.getrefcount(view) <= 3:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            view.pop(name, None)
    return found


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    """The variables that a function shares with the function in which it was defined."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has not been assigned yet
            found[name] = cell.cell_contents
    return found


def module_namespaces() -> dict[str, dict[str, Any]]:
    """The global variables of each imported module, by the module's name."""
    modules = sys.modules.copy().items()
    return {name: _MODULE_DICT.__get__(m) for name, m in modules if is_a(m, types.ModuleType)}
