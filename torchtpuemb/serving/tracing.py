"""A `forward` for one module alone, which leaves its class as torch's tools expect it."""

import copy
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchtpuemb import _torch


class OwnForward:
    """Gives a module a `forward` that runs `function(module, ...)`, by default its class's `forward`.

    Under `torch.export` it assumes nothing of an open size. Otherwise any layer after a lookup would assume
    that `len(offsets) - 1` is above 1, and the program would refuse a single example.

    Args:
        is_root: Whether it is a collection and the whole model. In a strict export it then returns a dict,
            since a program has only torch's types and `ServingOutput.in_torchs_type` cannot be traced.
    """

    def __init__(self, module: nn.Module, function: Callable[..., Any] | None, is_root: bool) -> None:
        self._arguments = module, function, is_root
        run = function or type(module).forward

        @functools.wraps(type(module).forward, ("__doc__",), ())  # for its signature
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                list(module.met_parameters.parameters())  # type: ignore[union-attr]
                if is_root and torch.compiler.is_exporting() and not _torch.has_forward_hooks(module):
                    return _torch.tree_map_only(torch.Tensor, lambda same: same, run(module, *args, **kwargs))
            elif torch.compiler.is_exporting():
                with _torch.tracing_any_size():
                    output = run(module, *args, **kwargs)
                _torch.allow_one_example((args, kwargs))
                return output
            return run(module, *args, **kwargs)

        # A strict export of torch 2.9 takes such a module's parameters for inputs, unless it has met them.
        vars(module)["met_parameters"] = nn.ParameterList(
            module.parameters(recurse=False) if vars(module) else ()
        )
        # In this order: pickle stores a method by its name, and finds ours once it has built this object.
        vars(module).update(__prepare_scriptable__=self, forward=types.MethodType(forward, module))

    def __reduce__(self) -> Any:
        return OwnForward, self._arguments

    def __call__(self) -> nn.Module:
        """What `torch.jit.script` compiles: a copy with the same tensors, and only its classes' methods."""
        module = self._arguments[0]
        tensors = itertools.chain(module.parameters(), module.buffers())
        twin = copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})
        for inner in twin.modules():
            if isinstance(vars(inner).get("__prepare_scriptable__"), OwnForward):
                del inner.forward, inner.__prepare_scriptable__, inner.met_parameters
        return twin
