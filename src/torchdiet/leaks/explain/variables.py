"""Where the search for holders starts: closures, the locals of running functions, and globals."""

import os
import sys
import threading
from collections.abc import Sequence
from traceback import walk_stack, walk_tb
from types import FrameType, FunctionType, MethodType
from typing import Any

from torchdiet.leaks.explain.heap import Heap, Rank, Scope
from torchdiet.leaks.explain.introspection import closure_of, locals_of, module_namespaces
from torchdiet.measure.user_code import UserCode, is_own_file


def _scopes(variables: dict[str, Any], where: str, rank: Rank, prefix: str = "") -> list[Scope]:
    """Make scopes of some variables. Vague names, such as `_` and `self`, are searched later."""
    if rank is not Rank.VARIABLES:
        return [Scope(variables, where, prefix, rank)]
    named = {name: value for name, value in variables.copy().items() if type(name) is str}
    vague = [name for name in named if name.startswith("_") or name in ("self", "Out")]
    later = Scope({name: named.pop(name) for name in vague}, where, prefix, Rank.INDIRECT)
    return [Scope(named, where, prefix), later]


def program_heap(
    user: UserCode, step: object, error: BaseException | None, ended: Sequence[FrameType] = ()
) -> Heap:
    """An unexplored heap whose roots are all the program's variables, nearest to `step` first.

    They include those in the traceback of `error`, and those of functions that may have `ended`.
    """
    modules = module_namespaces()
    scopes: list[Scope] = []
    near: dict[int, dict[str, Any]] = {}  # globals that the user writes without a module's name

    function = step.__func__ if type(step) is MethodType else step
    if type(function) is FunctionType:
        scopes += _scopes(closure_of(function), "a variable that the step uses", Rank.VARIABLES)
        if user.owns(function.__code__.co_filename):
            near[id(function.__globals__)] = function.__globals__

    threads = sys._current_frames()
    own_stack = [*walk_stack(threads.pop(threading.get_ident())), *((f, 0) for f in ended)]
    failed = walk_tb(None if error is None else error.__traceback__)
    others = [*failed, *(pair for top in threads.values() for pair in walk_stack(top))]
    for frames, rank in [(own_stack, Rank.VARIABLES), (others, Rank.INDIRECT)]:
        for frame, _ in frames:
            if is_own_file(file := frame.f_code.co_filename):
                continue
            where = f"a local of `{frame.f_code.co_name}`"
            its_rank = rank if user.owns(file) else Rank.LIBRARY_LOCALS
            scopes += _scopes(locals_of(frame), where, its_rank)
            if user.owns(file):
                near[id(frame.f_globals)] = frame.f_globals
    excluded = {id(frame) for frame, _ in (*own_stack, *others)} | near.keys()
    own_stack.clear()  # the list includes this frame, and that cycle would keep `scopes` alive

    for namespace in near.values():
        path = dict.get(namespace, "__file__")
        where = f"a global of {os.path.basename(path)}" if type(path) is str else "a global"
        scopes += _scopes(namespace, where, Rank.VARIABLES)
    scopes.append(Scope({"step": step}, "the step itself", rank=Rank.INDIRECT))
    libraries = set()
    for name, namespace in modules.items():
        if id(namespace) not in excluded:
            excluded.add(id(namespace))
            path = namespace.get("__file__")
            rank = Rank.INDIRECT if type(path) is str and user.owns(path) else Rank.LIBRARIES
            if rank is Rank.LIBRARIES:
                libraries.add(name)
            scopes += _scopes(namespace, f"a global of the module `{name}`", rank, f"{name}.")

    return Heap(excluded, libraries=libraries).start_from(scopes)
