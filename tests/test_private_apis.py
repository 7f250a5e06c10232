"""What the library assumes of the private APIs of torch, torch_xla, Lightning and Numba.

After an upgrade, a failure here names the API that changed, and the test's name says what it used to do.
"""

import contextlib

import numba
import numpy as np
import pytest
import torch
import torch.distributed as dist
from distributed import launch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import torchtpuemb as te
from torchtpuemb import _jit, _torch
from torchtpuemb.backends.xla import xla


class Hollow(torch.Tensor):
    """Answers each operation with the name of the hook that it came to."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return "function"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise LookupError(f"dispatch of {function.overloadpacket.__name__}")


def test_make_wrapper_subclass_needs_no_memory_and_disabling_subclasses_leaves_only_dispatch():
    hollow = _torch.wrapper(Hollow, (2**40, 2**10), dtype=torch.float64, device="cpu")
    assert hollow.neg() == "function"
    with _torch.without_subclasses():
        assert (hollow.shape, hollow.dtype) == ((2**40, 2**10), torch.float64)
        with pytest.raises(LookupError, match="dispatch of neg"):
            hollow.neg()
        with _torch.with_subclasses():
            assert hollow.neg() == "function"


def test_make_subclass_shares_memory_and_version_but_is_no_view():
    class Kind(torch.Tensor):
        pass

    plain = torch.zeros(2)
    other = _torch.detached_as(Kind, plain).add_(1)
    assert (type(other), other._base, plain.tolist(), _torch.version(plain)) == (Kind, None, [1, 1], 1)


def test_pytree_finds_and_maps_tensors_in_nested_arguments():
    arguments = ([torch.ones(2), 3], {"out": (torch.ones(5),)})
    assert _torch.tree_map_only(torch.Tensor, len, arguments) == ([2, 3], {"out": (5,)})
    assert _torch.tree_leaves(([2, 3], {"out": (5,)})) == [2, 3, 5]


@pytest.mark.parametrize("last", [8.0, float("inf"), float("nan")])
def test_amp_unscale_multiplies_in_place_and_flags_what_is_not_finite(last):
    gradients, found = [torch.tensor([4.0]), torch.tensor([last])], torch.zeros(1)
    _torch.unscale_(gradients, found, torch.tensor(0.25))
    assert (gradients[0].item(), found.item()) == (1, last != 8)


def test_disable_dynamo_keeps_a_function_out_of_compiled_graphs():
    is_traced = _torch.never_compiled(lambda: torch.compiler.is_compiling())
    function = torch.compile(lambda x: (x + 1, torch.compiler.is_compiling(), is_traced()), backend="eager")
    assert function(torch.ones(1))[1:] == (True, False)


def test_the_base_of_function_applies_it():
    class Doubling(torch.autograd.Function):
        forward = backward = staticmethod(lambda context, x: 2 * x)

    (result := _torch.untransformed_apply(Doubling)(leaf := torch.ones((), requires_grad=True))).backward()
    assert (result.item(), leaf.grad.item()) == (2, 2)


class Idle(torch.optim.Optimizer):
    @_torch.watched_only_if_needed
    def step(self, closure=None):
        pass


@pytest.mark.parametrize(
    "register",
    [
        torch.optim.Optimizer.register_step_pre_hook,
        torch.optim.Optimizer.register_step_post_hook,
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_optimizer_step_hooks_are_kept_where_we_look_for_them(register):
    optimizer, calls = Idle([torch.ones(1)], {}), []
    with register(optimizer, lambda *_: calls.append(1)):
        optimizer.step()
    assert calls == [1]


def test_optimizer_leaves_a_hooked_step_unwrapped_and_profiler_enabled_sees_a_profile():
    class Fresh(torch.optim.Optimizer):
        step = ours = _torch.watched_only_if_needed(lambda self: None)

    optimizer = Fresh([torch.ones(1)], {})
    assert Fresh.step is Fresh.ours
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    assert [event.name for event in profile.function_events] == ["Optimizer.step#Fresh.step"]


def test_version_rises_with_a_write_through_a_view_and_is_alias_of_knows_views():
    tensor = torch.ones(4)
    before, view = _torch.version(tensor), tensor[1:]
    view.sum()
    assert _torch.version(tensor) == before
    view.zero_()
    assert _torch.version(tensor) > before
    assert _torch.is_view_of(view, tensor) and _torch.is_view_of(view[1:], view)
    assert not _torch.is_view_of(view.clone(), tensor)


def test_transforms_and_dual_levels_say_that_they_are_active():
    seen = [_torch.is_transforming()]
    torch.vmap(lambda x: (seen.append(_torch.is_transforming()), x)[1])(torch.ones(1))
    with torch.autograd.forward_ad.dual_level():
        seen.append(_torch.is_transforming())
    assert [*seen, _torch.is_transforming()] == [False, True, True, False]


def test_sparse_indices_and_values_are_not_coalesced():
    tensor = torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 3.0], check_invariants=True)
    assert [part.tolist() for part in _torch.indices_and_values(tensor)] == [[[1, 0, 1]], [1, 2, 3]]


def test_a_compiled_module_keeps_the_original_in_orig_mod():
    module = nn.Linear(1, 1)
    compiled = torch.compile(module, backend="eager")
    assert getattr(compiled, _torch.compiled_child(compiled)) is module
    assert _torch.compiled_child(module) is None


def test_state_dict_metadata_keeps_a_module_from_converting_an_old_format():
    norm = nn.BatchNorm1d(1)  # whose first format had no count, so that loading makes one up
    entries = {key: value for key, value in norm.state_dict().items() if key != "num_batches_tracked"}
    assert norm.load_state_dict(entries, strict=False).missing_keys == []
    current = _torch.with_versions_of(norm.state_dict(), entries)
    assert norm.load_state_dict(current, strict=False).missing_keys == ["num_batches_tracked"]


def test_extra_state_has_the_key_that_we_look_for():
    class Extra(nn.Module):
        def get_extra_state(self):
            return 7

    assert Extra().state_dict() == {_torch.EXTRA_STATE: 7}


def test_module_conversions_reach_a_child_by_apply_and_read_its_parameters_dict():
    class Half(nn.Linear):
        def _apply(self, fn, recurse=True):
            with _torch.parameter_hidden(self, "weight"):
                return super()._apply(fn, recurse)

    (layer,) = nn.Sequential(Half(1, 1)).double()
    found = [(name, parameter.dtype) for name, parameter in _torch.own_parameters(layer).items()]
    assert found == [("weight", torch.float32), ("bias", torch.float64)]


def test_export_keeps_assert_async_and_backed_size_oblivious_allows_one_row():
    class Checked(nn.Module):
        def forward(self, x):
            _torch.assert_in_program((x > 0).all(), "not positive")
            return x[1:] * 2

    with _torch.tracing_any_size():
        sizes = ({0: torch.export.Dim("rows", min=1)},)
        program = torch.export.export(Checked(), (torch.ones(3),), dynamic_shapes=sizes).module()
    assert program(torch.ones(2)).tolist() == [2]
    with pytest.raises(RuntimeError, match="not positive"):
        program(torch.zeros(3))


def test_graph_task_id_marks_backward_and_forward_grad_is_off_in_a_custom_function():
    def where():
        return _torch.is_in_custom_function(), _torch.is_in_backward()

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            seen.append(where())
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            seen.append(where())
            return gradient

    seen = []
    Spy.apply(torch.ones((), requires_grad=True)).backward()
    assert seen == [(True, False), (False, True)]
    for mode in (contextlib.nullcontext, torch.no_grad, torch.inference_mode):
        with mode():
            assert where() == (False, False)


def under_ddp(place):
    model, ranks = nn.Linear(1, 1), []
    for parameter in model.parameters():
        nn.init.constant_(parameter, place.rank)
    model.register_forward_hook(lambda *_: ranks.append(_torch.enclosing_ddp() is wrapped))
    _torch.keep_from_ddp(model, ["weight", ".weight"])
    wrapped, x = nn.parallel.DistributedDataParallel(model), torch.tensor([[float(dist.get_rank())]])
    wrapped(x).backward()
    model(x)
    return model.weight.item(), model.weight.grad.item(), model.bias.item(), ranks


def test_ddp_neither_broadcasts_nor_averages_what_it_ignores_and_is_active_only_in_its_forward():
    assert launch.run("ranks", 2, under_ddp) == [(0, 0, 0, [True, False]), (1, 1, 0, [True, False])]


def test_lightning_should_accumulate_is_false_after_a_batch_that_steps():
    from lightning.pytorch import LightningModule, Trainer

    class Spy(LightningModule):
        def training_step(self, batch):
            return weight * batch

        def configure_optimizers(self):
            return torch.optim.SGD([weight])

        def on_train_batch_end(self, *_):
            seen.append((_torch.is_accumulating(self.trainer), self.global_step))

    seen, weight = [], torch.ones((), requires_grad=True)
    trainer = Trainer(accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, barebones=True)
    trainer.fit(Spy(), torch.utils.data.DataLoader([1.0, 2.0, 3.0], batch_size=None))
    assert seen == [(True, 0), (False, 1), (False, 2)]


def test_lightning_process_dataloader_injects_a_distributed_sampler():
    from lightning.pytorch import Trainer
    from lightning.pytorch.trainer.states import TrainerFn

    trainer = Trainer(accelerator="cpu", devices=2, strategy="ddp", barebones=True)
    trainer.state.fn, trainer.validating = TrainerFn.VALIDATING, True
    assert list(_torch.as_trainer_loads(trainer, torch.utils.data.DataLoader(range(4)))) == [0, 2]


def test_lightning_ddp_strategy_wraps_the_model_in_setup_model_with_its_ddp_kwargs():
    from lightning.pytorch import LightningModule
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.strategies import DDPStrategy

    class Strategy(DDPStrategy):
        def _setup_model(self, model):
            return model, _torch.ddp_options(self)

    strategy, module = Strategy(parallel_devices=[torch.device("cpu")], static_graph=True), LightningModule()
    strategy.cluster_environment = LightningEnvironment()
    strategy.connect(module)
    strategy.configure_ddp()
    assert strategy.model == (module, {"static_graph": True})


def test_numbas_function_cache_keeps_a_kernel_on_disk_and_overloads_lists_what_is_compiled(
    tmp_path, monkeypatch
):
    def read(address):
        _jit.prefetch(0)
        return numba.carray(_jit.pointer(address), 1, np.int64)[0]

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    first, second, value = _jit.kernel(read), _jit.kernel(read), np.array([7])
    assert not first.overloads
    assert first(value.ctypes.data) == second(value.ctypes.data) == 7
    assert first.overloads
    assert (len(first.stats.cache_hits), len(second.stats.cache_hits)) == (0, 1)


@pytest.mark.xla
def test_functionalization_can_be_turned_on_again_inside_a_dispatch():
    def write_through_a_view(args, kwargs):
        result = args[1].clone()
        result[1:].mul_(2)
        return result

    class Dispatching(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            return _torch.outside_dispatch(write_through_a_view, args, {})

    ones = torch.ones(3, device=te.xla_device())
    result = _torch.wrapper(Dispatching, (3,), dtype=ones.dtype, device=ones.device) + ones
    assert result.tolist() == [1, 2, 2]


@pytest.mark.xla
def test_compile_time_counts_each_new_graph_once():
    ones, counts = torch.ones(3, 1009).to(te.xla_device()), []
    xla.wait()
    for _ in range(3):
        counts.append(xla.compiles())
        ones.cumsum(1).cpu()
    assert np.diff(counts).tolist() == [1, 0]


@pytest.mark.xla
def test_a_user_computation_is_traced_like_any_operation():
    tripled_less = xla.operation(lambda a, b, *, times: a * a.scalar_like(times) - b)
    ones = torch.ones(2, device=te.xla_device())
    assert (tripled_less(ones, ones, times=3) + 1).tolist() == [3, 3]


def on_a_shuffled_mesh(place):
    from torch_xla.distributed.spmd import Mesh, wrap_if_sharded

    spmd = xla.Spmd(Mesh([2, 0, 3, 1], (4,)))
    whole = spmd.from_host(torch.arange(8.0).view(4, 2, 1).unbind())
    shard = spmd.to_shard(whole)
    sums = spmd.to_whole(shard.cumsum(0))
    return {
        "_xla_get_runtime_devices": spmd.local_shards,
        "_global_tensor_from_cpu_shards": {
            part.shard_device: part.data.ravel().tolist() for part in wrap_if_sharded(whole).local_shards
        },
        "_spmd_full_to_shard_shape": list(shard.shape),
        "_get_local_shards": [part.ravel().tolist() for part in spmd.to_host(sums)],
        "_get_xla_sharding_spec": [xla.is_split(sums), xla.is_split(torch.ones(4).to(place.device))],
        "_spmd_shard_to_full_shape": sums.cpu().ravel().tolist(),
    }


@pytest.mark.xla
def test_manual_sharding_computes_on_each_shard_alone_and_keeps_the_order_of_the_mesh():
    (found,) = launch.run("mesh", 4, on_a_shuffled_mesh)
    assert found == {
        "_xla_get_runtime_devices": [0, 1, 2, 3],
        "_global_tensor_from_cpu_shards": {
            "CPU:2": [0, 1],
            "CPU:0": [2, 3],
            "CPU:3": [4, 5],
            "CPU:1": [6, 7],
        },
        "_spmd_full_to_shard_shape": [2, 1],
        "_get_local_shards": [[0, 1], [2, 5], [4, 9], [6, 13]],
        "_get_xla_sharding_spec": [True, False],
        "_spmd_shard_to_full_shape": [0, 1, 2, 5, 4, 9, 6, 13],
    }


@pytest.mark.xla
def test_xla_clamps_a_gather_and_drops_a_scatter_whose_index_is_out_of_range():
    device = te.xla_device()
    table = torch.tensor([[1.0], [2.0]]).to(device)
    index = torch.tensor([2, 0, 2**31 - 1], dtype=torch.int32).to(device)
    rows = torch.tensor([[10.0], [20.0], [30.0]]).to(device)
    assert table.index_select(0, index).tolist() == [[2], [1], [2]]
    assert table.index_add(0, index, rows).tolist() == [[21], [2]]
    assert table.index_copy(0, index.long(), rows).tolist() == [[20], [2]]
