"""The torch function mode that sees each call of the model, and decides when it runs.

A call on activations is deferred if it can be: it becomes a node, and returns lazy tensors. Any
other call runs at once. If such a call needs a lazy tensor's values, or would disturb something
that the pending nodes depend on, those nodes are computed first. That is a *graph break*.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from torchdiet._torch_private.autograd_functions import (
    inside_a_function,
    intercepting_functions,
)
from torchdiet._torch_private.compiled import running_eagerly
from torchdiet._torch_private.fake_tensors import NEEDS_VALUES
from torchdiet._torch_private.functional import dropped_l1_weight
from torchdiet._torch_private.pytree import map_tensors, tensors_in
from torchdiet.dice.entropy import VoxelCrossEntropy, plain_cross_entropy
from torchdiet.dice.ranks import AllReduce
from torchdiet.patching import patched_attribute
from torchdiet.slabs.rules import dropout, lowering
from torchdiet.slabs.trace import losses
from torchdiet.slabs.trace.decompositions import DECOMPOSITIONS
from torchdiet.slabs.trace.deferred_call import DeferredCall, name_of
from torchdiet.slabs.trace.fake_run import (
    FakeRun,
    distinct_tensors,
    fake_run,
    meta_like,
)
from torchdiet.slabs.trace.lazy import Lazy
from torchdiet.slabs.trace.pending import storage_ids, touches
from torchdiet.slabs.trace.segments import Segments

# A lazy tensor can answer these without its values.
_QUERIES = set(
    """
    shape size dim ndim ndimension numel nelement len dtype device layout stride itemsize nbytes
    element_size is_contiguous is_floating_point is_complex is_cuda is_cpu is_meta is_mps is_xpu
    is_sparse is_nested is_quantized is_mkldnn get_device hash
    """.split()  # noqa: SIM905
)
_REQUIRES_GRAD = inspect.getattr_static(Tensor, "requires_grad").__get__
_TAKE_SIZES = (F.pad, F.interpolate)
_TAKE_ONLY_A_SHAPE = {
    *lowering.named("rand_like randn_like empty_like new_empty new_zeros new_ones new_full"),
    *(dropout.draw_bits, dropout.draw_channel_factors),
}
_DROPOUTS = lowering.named(
    "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout", [F]
)


class TraceMode(TorchFunctionMode):
    """Traces one call of a model."""

    def __init__(self, segments: Segments) -> None:
        super().__init__()
        self._segments, self._pending, self._paused = segments, segments.pending, False
        self._outer_function = inside_a_function()  # as in a reentrant checkpoint

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Trace a block, and end the last segment after it."""
        try:
            # A compiled layer or loss runs as it was written, since its calls must be seen.
            with running_eagerly(), intercepting_functions(self._apply_function), self:
                yield
            self._segments.finish()
        finally:
            self._pending.clear()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._paused or name_of(function) in _QUERIES:
            return function(*args, **kwargs)
        if function == _REQUIRES_GRAD and isinstance(args[0], Lazy):
            return args[0].current().requires_grad
        if function in _DROPOUTS and (kwargs.get("p") == 0 or not kwargs.get("training", True)):
            return args[0]
        if function is F.l1_loss:
            kwargs = kwargs | dropped_l1_weight()
        with self._pause():
            if inside_a_function() and not self._outer_function:
                return self._call_in_unseen_function(function, (args, kwargs))
            return self._call(function, (args, kwargs))

    def _pause(self) -> contextlib.AbstractContextManager[None]:
        """Let the tracer's own torch calls through."""
        return patched_attribute(self, "_paused", True)

    def _call(self, function: Any, arguments: tuple[Any, Any]) -> Any:
        if function in _TAKE_SIZES:
            arguments = map_tensors(_as_number, arguments)
        pending, tensors, name = self._pending, distinct_tensors(arguments), name_of(function)
        if touches(tensors, pending.writes):
            self._segments.break_before(f"{name}, of running statistics just updated")
        on_activations = self._any_activation(tensors)
        if on_activations and function in _TAKE_ONLY_A_SHAPE and len(tensors) == 1 and arguments[0]:
            return self._make_like(function, *arguments)
        if not (on_activations or pending.draws or touches(tensors, pending.reads)):
            return self._run(function, arguments)

        run = self._fake_run(function, arguments)
        # A fake run cannot show what a setter such as `x.data = y` changes.
        known = None if _is_setter(function) else run
        changed = [tensors[index] for index in known.written] if known else tensors
        if not on_activations:
            if touches(changed, pending.reads) or (run and run.is_random and pending.draws):
                self._segments.break_before(name, changed)
            return self._run(function, arguments)
        if known is None:
            return self._segments.break_and_run(name, function, arguments, changed if run else [])
        if touches(changed, pending.reads):  # as when a norm's running mean has been used already
            self._segments.break_before(name, changed)
        if (result := self._decomposed(function, arguments, known)) is not None:
            return result
        arguments = losses.check_first(function, arguments, self._segments.layer(), pending)

        results, only_reads = known.results, not known.written
        if only_reads and results and all(result.same_as is not None for result in results):
            same = (tensors[result.same_as or 0] for result in results)  # as `.float()` may return
            return map_tensors(lambda _: next(same), known.returned)
        all_real = not any(isinstance(tensor, Lazy) for tensor in tensors)
        if only_reads and all_real and all(result.view_of is not None for result in results):
            return self._run(function, arguments)  # a view of an input, which costs nothing
        return self._defer(function, arguments, known, changed)

    def _defer(self, function: Any, arguments: Any, run: FakeRun, changed: list[Tensor]) -> Any:
        pending, segments, result = self._pending, self._segments, NotImplemented
        if not (run.is_random and segments.is_reseeded()):  # a draw that waited would miss the seed
            result = DeferredCall(function, arguments, run, segments.layer(), pending).defer()
        if result is NotImplemented:
            result = segments.break_and_run(name_of(function), function, arguments, changed)
            pending.resident.add_saved(run.footprint.saved_bytes)
            return result
        pending.writes |= storage_ids(changed)
        return map_tensors(pending.track, result)

    def _decomposed(self, function: Any, arguments: Any, run: FakeRun) -> Tensor | None:
        """The result of tracing the function's decomposition, if it has one for this call."""
        decomposition, (args, kwargs) = DECOMPOSITIONS.get(function), arguments
        if not (decomposition and args):
            return None
        with patched_attribute(self, "_paused", False), self:
            if function is not Tensor.to:  # autocast may choose another type than the input's
                args = (args[0].to(run.results[0].like.dtype), *args[1:])
            return decomposition(*args, **kwargs)

    def _make_like(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A call such as `randn_like(x)`, for which `x` need not be computed.

        Random numbers are drawn at once, so that they are the plain model's whatever it does to the
        generator, unless an earlier draw is waiting for its operands.
        """
        like, *others = args
        kwargs = {**kwargs, "device": kwargs.get("device") or like.device}
        arguments = (meta_like(like), *others), kwargs
        run = self._fake_run(function, arguments)
        if run and (self._pending.draws or not run.is_random):
            return self._defer(function, arguments, run, [])
        if run and run.footprint.scratch_bytes:
            self._pending.reserve(self._segments.layer(), run.footprint.scratch_bytes)
        return self._run(function, arguments)

    def _any_activation(self, tensors: list[Tensor]) -> bool:
        return any(isinstance(t, Lazy) or self._pending.resident.is_activation(t) for t in tensors)

    def _fake_run(self, function: Any, arguments: Any) -> FakeRun | None:
        """What the call does, or None if fake tensors cannot show that."""
        tensors = distinct_tensors(arguments)
        grads = [(t.current() if isinstance(t, Lazy) else t).requires_grad for t in tensors]
        try:
            return fake_run(function, arguments, grads, self._pending.device)
        except (NotImplementedError, *NEEDS_VALUES):
            return None
        except Exception:
            # A function with a rule needs no values, so the model has made a mistake, such as a
            # wrong shape. Raising now gives the traceback the line that made it.
            if function in lowering.LOWERINGS:
                raise
            return None

    def _apply_function(self, name: str, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a custom `autograd.Function`. Its backward is its own, so it needs real tensors."""
        if self._paused:
            return apply(*args, **kwargs)
        if getattr(apply, "__self__", None) is CheckpointFunction:  # the plan decides what to keep
            block, _, *inputs = args
            tracked = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
            with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
                return block(*inputs)
        if getattr(apply, "__self__", None) is VoxelCrossEntropy and isinstance(args[0], Lazy):
            return plain_cross_entropy(*args)
        with self._pause():
            if getattr(apply, "__self__", None) is AllReduce and isinstance(args[0], Lazy):
                return losses.all_reduce(args[0], args[1], self._segments.layer(), self._pending)
            tensors = tensors_in((args, kwargs))
            if self._any_activation(tensors):
                return self._segments.break_and_run(name, apply, (args, kwargs))
            if self._pending.draws or touches(tensors, self._pending.writes):
                self._segments.break_before(name)
            return self._segments.run(apply, (args, kwargs))

    def _call_in_unseen_function(self, function: Any, arguments: Any) -> Any:
        """Handle a call made by the `forward` of a Function whose `apply` we did not intercept.

        Autograd has already taken that Function's lazy arguments for constants. If any needs a
        gradient, it is too late to give it one.
        """
        tensors = tensors_in(arguments)
        if any(t.current().requires_grad for t in tensors if isinstance(t, Lazy)):
            raise RuntimeError(
                f"{self._segments.layer()} calls an autograd.Function through an alias, which "
                f"slabwise cannot follow on torch {torch.__version__}; write `Swish.apply(x)` "
                "in place of `swish(x)`, where `swish = Swish.apply`"
            )
        if self._any_activation(tensors):
            return self._segments.break_and_run(name_of(function), function, arguments)
        return self._call(function, arguments)

    def _run(self, function: Any, arguments: tuple[Any, Any]) -> Any:
        """Make a call of a torch function now. In a plan, a large constant stays fake."""
        may_be_fake = self._segments.placeholders and not _is_setter(function)
        if may_be_fake and not self._any_activation(tensors_in(arguments)):
            return self._segments.run(function, arguments, self._fake_run(function, arguments))
        return self._segments.run(function, arguments)


def _is_setter(function: Any) -> bool:
    return getattr(function, "__name__", "") == "__set__"


def _as_number(tensor: Tensor) -> Any:
    """A size that was given as a tensor, as many U-Nets give their padding, as an integer."""
    is_size = type(tensor) is Tensor and tensor.ndim < 2 and tensor.numel() == 1
    return tensor.item() if is_size and not tensor.is_floating_point() else tensor
