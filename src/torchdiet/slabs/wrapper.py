"""`slabwise`: the same model in a fraction of the memory."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, nn

from torchdiet._torch_private.compiled import uncompiled
from torchdiet._torch_private.exporting import is_exporting, is_fx_symbolic_tracing
from torchdiet._torch_private.module_proxy import ModuleProxy
from torchdiet._torch_private.pytree import map_tensors, tensors_in
from torchdiet.display.units import format_bytes, parse_bytes
from torchdiet.slabs import driver
from torchdiet.slabs.plan import Plan, Planner
from torchdiet.slabs.trace.tracer import Loss

_tracing = ContextVar("tracing", default=False)


class Slabwise(ModuleProxy):
    """What `slabwise` returns. It has the attributes, submodules and state of the model."""

    _planner: Planner
    _wrapper_loss: Callable[..., Any] | None = None  # a pickle from version 0.1 has none

    def __init__(
        self, model: nn.Module, budget: int | None, loss: Callable[..., Any] | None = None
    ) -> None:
        super().__init__(model)
        vars(self).update(_planner=Planner(budget), _wrapper_loss=loss)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model in slabs. While it is being exported, call the plain model.

        If the wrapper has a loss and the call has a `target`, it returns `loss(output, target)`.
        Keywords that the model's `forward` does not take, such as `mask`, then go to the loss.
        """
        if is_exporting():
            return self._plain(args, kwargs)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._forward)(args, kwargs)
        return self._forward(args, kwargs)

    def _forward(self, args: Any, kwargs: Any) -> Any:
        if is_fx_symbolic_tracing():
            _refuse("torch.fx")
        if _tracing.get():  # inside another slabwise model, whose plan covers this one
            return self._plain(args, kwargs)
        kwargs, loss = self._split(kwargs)
        try:
            result = self._run(args, kwargs, loss, plan_only=False)[0]
        except TypeError as error:
            if self._wrapper_loss is not None and loss is None:
                error.add_note("To get the loss, pass the labels as in model(x, target=labels).")
            raise
        return result if loss else _with_subclass_of(tensors_in((args, kwargs)), result)

    def _plain(self, args: Any, kwargs: Any) -> Any:
        kwargs, loss = self._split(kwargs)
        output = self._model(*args, **kwargs)
        return loss.of(output) if loss else output

    def _split(self, kwargs: dict[str, Any]) -> tuple[dict[str, Any], Loss | None]:
        """The keywords for the model, and the call of the loss if there is to be one."""
        if self._wrapper_loss is None:
            return kwargs, None
        kwargs = dict(kwargs)
        if (target := kwargs.pop("target", None)) is None:
            return kwargs, None
        others = [name for name in kwargs if _is_for_loss(name, self._model, self._wrapper_loss)]
        keywords = {name: kwargs.pop(name) for name in others}
        return kwargs, Loss(self._wrapper_loss, target, keywords)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these inputs, in the present training, gradient and autocast modes.

        It takes the arguments of a call, with `target` if the loss is to count. Meta tensors will
        do. The model's buffers and attributes and the random state stay as they are. But forward
        hooks run, and what they keep outside the model is a meta tensor.

        Raises:
            BudgetError: If the budget cannot be met. Its `least_bytes` is the least that can.
        """
        devices = {p.device for p in self._model.parameters() if p.device.type in ("cuda", "mps")}
        with torch.random.fork_rng(devices, device_type=next((d.type for d in devices), "cuda")):
            return self._run(args, *self._split(kwargs), plan_only=True)[1]

    def _run(self, args: Any, kwargs: Any, loss: Loss | None, plan_only: bool) -> tuple[Any, Plan]:
        token = _tracing.set(True)
        try:
            return driver.run(self._model, self._planner, (args, kwargs), loss, plan_only=plan_only)
        finally:
            _tracing.reset(token)

    def _moved_along(self) -> list[nn.Module]:
        return [self._wrapper_loss] if isinstance(self._wrapper_loss, nn.Module) else []

    def __prepare_scriptable__(self) -> NoReturn:
        # If this returned the plain model, PyTorch would put that into the user's parent module.
        _refuse("torch.jit.script")

    def __repr__(self) -> str:
        budget = self._planner.budget
        loss = "" if self._wrapper_loss is None else f", loss={self._wrapper_loss!r}"
        return f"slabwise({self._model!r}{loss}, budget={budget and format_bytes(budget)})"


def slabwise(
    model: nn.Module, *, loss: Callable[..., Any] | None = None, budget: int | str | None = None
) -> Slabwise:
    """Run a 2D or 3D network a slab of slices at a time, with the same results in far less memory.

    Outputs, gradients and running statistics are the model's own, up to rounding. The wrapper
    shares its parameters and `state_dict` keys, and the model itself stays usable. An operation
    that cannot be done in slabs is computed whole, and `plan` lists it. If slabs would save
    next to nothing, the model runs as it is.

    Args:
        model: A module that takes a (B, C, D, H, W) volume or a (B, C, H, W) image, among any other
            arguments. If it is a wrapper already, it gets the new budget and keeps its loss.
        loss: With this, `wrapper(x, target=labels)` returns `loss(model(x), labels)`, and
            `wrapper(x)` still returns the output. The output is never stored whole for our losses
            and drop-ins, cross-entropy, or the mean squared or absolute error. Any other loss gives
            the right result too. A loss's own parameters are not among the wrapper's.
        budget: Bytes, or text such as "4GiB", for parameters, their gradients, inputs,
            activations, outputs and workspace, and for `loss` and its target. Optimizer state is
            extra. Without a budget, it takes the savings that cost little time. On a GPU it may
            recompute more than on a CPU, in order to launch fewer kernels.

    Returns:
        A module to call in place of `model`, with the same arguments. Its `plan` method takes
        those arguments too, and says what a call would store and recompute.

    Raises:
        TypeError: If `model` is not an `nn.Module`, or is TorchScript, `DataParallel` or
            `DistributedDataParallel`. Write `DistributedDataParallel(slabwise(model))` instead.
            Also if `loss` cannot be called.
        ValueError: If `budget` is not an amount of memory. Calling the returned module raises it
            too, if no argument has four or five axes.
        BudgetError: When the returned module is called, if the budget is too small for the input.
            Its `least_bytes` is the smallest budget that can be met.

    Example:
        >>> net = torchdiet.UNet3d(1, 100, width=8)
        >>> model = slabwise(net, loss=torchdiet.DiceLoss(), budget="64MiB")
        >>> volume, labels = torch.randn(1, 1, 96, 32, 32), torch.randint(100, (1, 96, 32, 32))
        >>> model(volume, target=labels).backward()
        >>> model.plan(volume, target=labels).peak_bytes <= 64 * 2**20
        True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"slabwise takes an nn.Module, not a {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("slabwise cannot follow TorchScript; wrap the model as it was before that")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise TypeError("wrap in the other order: DistributedDataParallel(slabwise(model))")
    if isinstance(loss, type):
        raise TypeError(f"loss is the class {loss.__name__}; pass {loss.__name__}() instead")
    if not (loss is None or callable(loss)):
        raise TypeError(f"loss must be a function or a module, not a {type(loss).__name__}")
    if loss is None and isinstance(model, Slabwise):
        loss = model._wrapper_loss
    return Slabwise(unwrap(model), None if budget is None else parse_bytes(budget), loss)


def unwrap(model: nn.Module) -> nn.Module:
    """The plain model under a `slabwise` wrapper, to export it or to save it without torchdiet.

    Nothing is copied or changed, so the wrapper stays usable and shares its weights with the
    result. Any other module comes back as it is, even if it has a wrapper inside. So write
    `unwrap(parallel.module)` for `DistributedDataParallel`, and `unwrap(net.encoder)` for a
    wrapped part of a larger model. With `torch.compile`, pass the module that you compiled.

    Example:
        >>> net = torchdiet.UNet3d(1, 2, width=8)
        >>> unwrap(slabwise(net)) is net and unwrap(net) is net
        True
    """
    return model._model if isinstance(model, Slabwise) else model


def _is_for_loss(keyword: str, model: nn.Module, loss: Callable[..., Any]) -> bool:
    """Whether a keyword of a call goes to the loss. If both name it, it goes to the model."""
    of_model, of_loss = (_takes(function, keyword) for function in (model, loss))
    if of_model == of_loss == "among any":
        raise TypeError(
            f"both the model and the loss take any keyword, so {keyword!r} could be for either; "
            "give slabwise a loss that names its keywords, such as "
            "lambda output, target, mask: criterion(output, target, mask=mask)"
        )
    return of_model is None or (of_model == "among any" and of_loss == "by name")


def _takes(function: Any, keyword: str) -> Literal["by name", "among any", None]:
    function = uncompiled(function)
    parameters = inspect.signature(getattr(function, "forward", function)).parameters
    if keyword in parameters:
        return "by name"
    return "among any" if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else None


def _refuse(tool: str) -> NoReturn:
    raise TypeError(
        f"{tool} cannot follow a slabwise model; give it torchdiet.unwrap(model), which has the "
        "same weights. If only a part is wrapped, set net.part = torchdiet.unwrap(net.part) first"
    )


def _with_subclass_of(inputs: list[Tensor], output: Any) -> Any:
    """Give the output the type and metadata that an input such as a `MetaTensor` passes on.

    Slabs are computed on plain tensors. So each result now takes part in one operation with the
    input, which changes and copies nothing, and the subclass does what it does for any operation.
    """
    subclassed = [tensor for tensor in inputs if type(tensor) not in (Tensor, nn.Parameter)]
    if not subclassed:
        return output
    source = max(subclassed, key=Tensor.dim)  # the first volume

    def convert(result: Tensor) -> Tensor:
        if type(result) is not Tensor or any(result is tensor for tensor in inputs):
            return result
        return result.type_as(source.new_zeros(0, dtype=result.dtype, device=result.device))

    return map_tensors(convert, output)
