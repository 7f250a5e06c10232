"""Every private API of torch and Lightning that this library uses. tests/test_private_apis.py checks each."""

import contextlib
import functools
import operator
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import register_pytree_node, tree_leaves, tree_map_only

__all__ = ["register_pytree_node", "tree_leaves", "tree_map_only"]


without_subclasses: Any = torch._C.DisableTorchFunctionSubclass
with_subclasses: Any = torch._C._EnableTorchFunction
unscale_: Any = torch._amp_foreach_non_finite_check_and_unscale_
wrapper: Any = Tensor._make_wrapper_subclass
detached_as: Any = Tensor._make_subclass  # (subclass, tensor): unlike `as_subclass`, it keeps no base alive
assert_in_program: Any = torch._assert_async
own_parameters: Callable[[torch.nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")

EXTRA_STATE = "_extra_state"  # the key of `get_extra_state()` in a `state_dict`

_stock_only: list[Any] = []


def never_compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.disable`, without importing the compiler before the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def is_transforming() -> bool:
    """Whether this is inside a transform of `torch.func`, or forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def before_stock_steps(hook: Callable[..., None]) -> None:
    """Register a hook for every optimizer's `step`. It alone does not make ours watched."""
    _stock_only.append(register_optimizer_step_pre_hook(hook))


def watched_only_if_needed[Function: Callable[..., Any]](step: Function) -> Function:
    """Skip the wrapper that torch puts around `Optimizer.step` while no hook or profiler would use it.

    It costs a tenth of a small step.
    """
    hooks = sys.modules[torch.optim.Optimizer.__module__]
    watched = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        has_global_hooks = (
            len(hooks._global_optimizer_pre_hooks) > len(_stock_only) or hooks._global_optimizer_post_hooks
        )
        is_watched = has_hooks or has_global_hooks or torch.autograd._profiler_enabled()
        is_wrapped = type(optimizer).step is not choose  # by torch, around a subclass's `step`
        return (watched if is_watched and not is_wrapped else step)(optimizer, *args, **kwargs)

    choose.hooked = True  # type: ignore[attr-defined]
    return choose  # type: ignore[return-value]


def call_without_grad(function: Callable[[], None]) -> None:
    """`torch.no_grad()` around a call, without the objects that cost a small step a hundredth of its time."""
    was_enabled = torch.is_grad_enabled()
    try:
        torch._C._set_grad_enabled(False)
        function()
    finally:
        torch._C._set_grad_enabled(was_enabled)


def untransformed_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for use outside transforms. Its Python layer costs a thirtieth of a small step."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def version(tensor: Tensor) -> int:
    """Goes up when the tensor, or a view of it, is changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_view_of(tensor: Tensor, base: Tensor) -> bool:
    return torch._C._is_alias_of(tensor, base)  # type: ignore[attr-defined]


def indices_and_values(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values as they are stored. Coalescing them would change how later sums round."""
    return tensor._indices(), tensor._values()


def compiled_child(module: torch.nn.Module) -> str | None:
    """The attribute that holds the original, if `module` came from `torch.compile`."""
    return "_orig_mod" if "_orig_mod" in module._modules else None


def with_versions_of(state_dict: Mapping[str, Any], entries: Mapping[str, Any]) -> dict[str, Any]:
    """`entries`, which `load_state_dict` would otherwise convert from each module's oldest format."""
    result: Any = OrderedDict(entries)
    result._metadata = getattr(state_dict, "_metadata", None)
    return result


@contextlib.contextmanager
def parameter_hidden(module: torch.nn.Module, name: str) -> Iterator[None]:
    """Inside, `to()` and its relatives pass by the parameter `name`, if the module has one."""
    hidden = {key: value for key, value in module._parameters.items() if key == name}
    module._parameters.update(dict.fromkeys(hidden))
    try:
        yield
    finally:
        module._parameters.update(hidden)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks)


def tracing_any_size() -> contextlib.AbstractContextManager[None]:
    """Inside, `torch.export` does not assume that an open size is above 1."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def allow_one_example(inputs: Any) -> None:
    """Let a traced program take a single example, where one input's size follows from another's.

    `torch.export` records an open size as at least 2, and checks only bounds above that. But once it knows
    that `len(offsets)` is `len(ids) + 1`, it checks for at least 3. So record `len(ids)` as at least 1.
    """
    tensors: list[Any] = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
    for size in (size for tensor in tensors for size in tensor.shape if isinstance(size, torch.SymInt)):
        formula, bounds = size.node.expr, size.node.shape_env.var_to_range
        for source in formula.free_symbols if not formula.is_Symbol else ():
            if bounds[source].lower == 2:
                bounds[source] = type(bounds[source])(1, bounds[source].upper)


def is_accumulating(trainer: Any) -> bool:
    """Whether a Lightning `Trainer` takes no optimizer step for the current batch."""
    return trainer.fit_loop._should_accumulate()


def as_trainer_loads(trainer: Any, dataloader: Any) -> Any:
    """`dataloader` with the sampler that a Lightning `Trainer` would give it in its current stage."""
    from lightning.pytorch.trainer.connectors.data_connector import _process_dataloader

    return _process_dataloader(trainer, trainer.state.fn, trainer.state.stage, dataloader)


def ddp_options(strategy: Any) -> dict[str, Any]:
    """What a Lightning `DDPStrategy` would give to `DistributedDataParallel` in its `_setup_model`."""
    return strategy._ddp_kwargs


def keep_from_ddp(model: torch.nn.Module, names: list[str]) -> None:
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)


def timeout_of(group: Any) -> Any:
    """How long a process group's collective calls wait. None if its back end does not say."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return options and options._timeout


def enclosing_ddp() -> Any:
    """The `DistributedDataParallel` whose forward pass is running, if any, and if it has several ranks."""
    wrapper = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return None if wrapper is None or wrapper.process_group.size() == 1 else wrapper


def autograd_knows(device: torch.device) -> bool:
    """Whether the engine has a queue for `device`. It makes them once, in the first backward pass."""
    with torch.inference_mode(False):
        leaf = torch.empty(0, dtype=torch.float32, device=device, requires_grad=True)
        try:
            leaf.backward(leaf.detach())
        except RuntimeError as error:
            return "device_ready_queues_" not in str(error)
    return True


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_custom_function() -> bool:
    """Whether an `autograd.Function` is running its `forward`, as reentrant checkpointing does."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@functools.cache
def _is_functionalized(device: torch.device) -> bool:
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False):
        return torch._is_functional_tensor(torch.empty(0, device=device))


def outside_dispatch(operation: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run `operation(args, kwargs)` inside `__torch_dispatch__` as if it were outside.

    On a device that records operations, tensors have a wrapper that makes views and in-place operations
    work. The dispatcher takes it off the arguments, switches it off, and puts it on the result.
    """
    stripped = False

    def wrap(tensor: Tensor) -> Tensor:
        nonlocal stripped
        if (
            type(tensor) is not Tensor
            or torch._is_functional_tensor(tensor)
            or not _is_functionalized(tensor.device)
        ):
            return tensor
        stripped = True
        return torch._to_functional_tensor(tensor)

    def strip(tensor: Tensor) -> Tensor:
        if not (stripped and torch._is_functional_tensor(tensor)):
            return tensor
        torch._sync(tensor)
        return torch._from_functional_tensor(tensor)

    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False):
        return tree_map_only(Tensor, strip, operation(*tree_map_only(Tensor, wrap, (args, kwargs))))


def use_counts(tensor: Tensor) -> tuple[int, int, int]:
    """How many hold a tensor in C++, how many hold its storage, and the weak references to both."""
    storage = tensor.untyped_storage()
    held = torch._C._storage_Use_Count(storage._cdata) + sys.getrefcount(storage)
    return tensor._use_count(), held, sum(map(weakref.getweakrefcount, (tensor, storage)))  # type: ignore[attr-defined]


def with_base(tensor: Tensor) -> tuple[Tensor, ...]:
    """A tensor, and the one that it is a view of, if any."""
    return (tensor,) if tensor._base is None else (tensor, tensor._base)


def owns_its_memory(tensor: Tensor) -> bool:
    """Whether torch allocated it for this process. That of NumPy, DLPack or a file cannot be resized."""
    if tensor.layout is not torch.strided or tensor._is_zerotensor():
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and not storage.is_shared()


def is_observed() -> bool:
    """Whether a debugger, a profiler or a mode sees each call, and so may hold what is passed to it."""
    has_modes = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    return bool(sys.gettrace() or sys.getprofile() or has_modes)


def wait_for_collectives(result: Any) -> None:
    """Wait for the work that a function of `torch.distributed`, or the operation under it, has returned."""
    for work in tree_leaves(result):
        if isinstance(work, torch.ScriptObject | torch.distributed.Work):
            work.wait()  # type: ignore[union-attr]


def help_to_find_last(saver_class: Any, find: Callable[[Any, Any, Any], set[str] | None]) -> None:
    """For `ckpt_path="last"`, have `ModelCheckpoint` ask `find(saver, trainer, folder)` before it looks."""
    look = saver_class._find_last_checkpoints

    def find_or_look(saver: Any, trainer: Any) -> set[str]:
        found = find(saver, trainer, saver._ModelCheckpoint__resolve_ckpt_dir(trainer))
        return look(saver, trainer) if found is None else found

    saver_class._find_last_checkpoints = find_or_look


def averaged_model(callback: Any) -> Any:
    """The `AveragedModel` of Lightning's `WeightAveraging`. It is None until a fit has begun."""
    return callback._average_model


def fabric_ddp_options(strategy: Any) -> dict[str, Any]:
    """What Fabric's `DDPStrategy` would give to DDP."""
    return {"device_ids": strategy._determine_ddp_device_ids(), **strategy._ddp_kwargs}
