"""Tables that are sharded over processes, under torch's own tools. One process is the reference."""

import copy
import functools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from distributed.launch import Place, run, run_here
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.optim import swa_utils

import torchtpuemb as te
from torchtpuemb.storage import span

EXAMPLES = 12


class Model(nn.Module):
    def __init__(self, place, is_sharded=True):
        super().__init__()
        tables = [te.Table("item", 13, 4), te.KeyedTable("user", 32, 4, evict="lru")]
        self.tables = te.EmbeddingCollection(
            tables, device=place.device, shard_over=place.shard_over if is_sharded else None
        )
        self.dense = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 1)).to(
            place.device
        )  # they split unevenly

    def forward(self, ids):
        return self.dense(self.tables({"item": ids % 13, "user": ids}).concat())


def train(place, model, optimizers, steps, clip=None, after_step=lambda: None):
    for step in steps:
        model((torch.arange(EXAMPLES) * (step + 2) + step)[place.share(EXAMPLES)]).sin().mean().backward()
        norm = clip(model.parameters(), 0.05) if clip else None
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        after_step()
    return norm


def values(model):
    dense = [getattr(p, "full_tensor", p.cpu)().detach() for p in model.dense.parameters()]
    return te.retrieve_all(model), dense


OPTIMIZERS = {
    "combined": lambda model: [
        te.optim.Combined(
            [
                te.optim.Adam(model.tables.parameters(), lr=0.1),
                torch.optim.Adam(model.dense.parameters(), 0.1),
            ]
        )
    ],
    "apart": lambda model: [
        te.optim.Adam(model.tables.parameters(), lr=0.1),
        torch.optim.Adam(model.dense.parameters(), 0.1),
    ],
    "ours": lambda model: [te.optim.Adagrad(model.parameters(), lr=0.1)],
}


def fsdp_stint(place, kind, load_from, steps, save_to, split="rows"):
    model, clip = Model(place), nn.utils.clip_grad_norm_
    if place.shard_over:
        shape = (place.ranks, 1) if split == "replicas" else (place.ranks,)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
        by_columns = (lambda p: Shard(1) if p.shape[-1] == 8 else None) if split == "columns" else None
        fully_shard(
            model, mesh=mesh, ignored_params=set(model.tables.parameters()), shard_placement_fn=by_columns
        )
        clip = te.optim.clip_grad_norm_
    optimizer, *others = OPTIMIZERS[kind](model)
    extra = {"dense": others[0]} if others else {}
    if load_from:
        te.checkpoint.load(load_from, model, optimizer, extra=extra)
    norm = train(place, model, [optimizer, *others], steps, clip)
    if save_to:
        te.checkpoint.save(save_to, model, optimizer, extra=extra, incremental=True)
    return values(model), norm


@pytest.mark.parametrize(
    ("kind", "split"),
    [*((kind, "rows") for kind in OPTIMIZERS), ("combined", "replicas"), ("combined", "columns")],
)
def test_fsdp2_beside_sharded_tables_clips_and_resumes_on_other_ranks(kind, split, tmp_path):
    run("ranks", 2, fsdp_stint, kind, None, range(2), tmp_path, split)
    results = run("ranks", 3, fsdp_stint, kind, tmp_path, range(2, 4), tmp_path)
    torch.testing.assert_close(results, [run_here(fsdp_stint, kind, None, range(4), None)] * 3)
    assert results[0][1] > 0.05
    wanted = run_here(fsdp_stint, kind, None, range(5), None)
    torch.testing.assert_close(run_here(fsdp_stint, kind, tmp_path, [4], None), wanted)
    torch.testing.assert_close(run("ranks", 2, fsdp_stint, kind, tmp_path, [4], None, split), [wanted] * 2)


def save_fsdp_alone(place, folder):
    model = Model(place, is_sharded=False)
    wanted = values(model)
    fully_shard(model.dense, mesh=init_device_mesh("cpu", (place.ranks,)))
    with torch.no_grad():  # after which FSDP2 keeps the layers whole
        model.eval()(torch.arange(3))
    te.checkpoint.save(folder, model)
    with pytest.raises(RuntimeError, match="ignored_params"):
        fully_shard(Model(place), mesh=init_device_mesh("cpu", (place.ranks,)))
    return wanted


def test_fsdp2_is_saved_without_a_sharded_table_too(tmp_path):
    wanted = run("ranks", 2, save_fsdp_alone, tmp_path)[0]
    te.checkpoint.load(tmp_path, model := Model(Place()))
    torch.testing.assert_close(values(model), wanted)


def through_dcp(place, folder):
    saved, loaded = Model(place), Model(place)
    train(place, saved, OPTIMIZERS["ours"](saved), range(2))
    dcp.save(saved.state_dict(), checkpoint_id=folder, no_dist=True)
    dcp.load(state := loaded.state_dict(), checkpoint_id=folder, no_dist=True)
    loaded.load_state_dict(state)
    return values(loaded), values(saved)


def load_from_dcp(place, folder):
    model = Model(place)
    with pytest.raises(dcp.CheckpointException, match=r"te\.checkpoint\.save"):
        dcp.save(model.state_dict(), checkpoint_id=folder / "other")
    dcp.load(state := model.state_dict(), checkpoint_id=folder)
    model.load_state_dict(state)
    return values(model)


def test_distributed_checkpoint_loads_onto_ranks_and_names_what_saves_from_them(tmp_path):
    loaded, saved = run_here(through_dcp, tmp_path)
    torch.testing.assert_close([loaded, *run("ranks", 2, load_from_dcp, tmp_path)], [saved] * 3)


@pytest.mark.xla
def test_distributed_checkpoint_holds_tables_on_a_mesh(tmp_path):
    torch.testing.assert_close(*run("mesh", 4, through_dcp, tmp_path)[0])


def zero_a_row(weight):
    weight.data.normal_(0, 0.02)
    weight.data[3] = 0
    weight.data[-2].zero_()
    weight.data[5:7].fill_(2)
    weight.data[:, 1] = torch.arange(49.0)
    weight.data.copy_(2 / (weight.data.abs() + 1).sqrt())


INITIALIZERS = [
    *(getattr(nn.init, f"{name}_") for name in ("normal", "uniform", "zeros", "ones", "eye", "orthogonal")),
    *(
        getattr(nn.init, f"{name}_{kind}_")
        for name in ("xavier", "kaiming")
        for kind in ("normal", "uniform")
    ),
    nn.init.trunc_normal_,
    functools.partial(nn.init.trunc_normal_, a=1.0, b=1.5),
    functools.partial(nn.init.constant_, val=3),
    functools.partial(nn.init.sparse_, sparsity=0.5),
    zero_a_row,
]


def initialize(place):
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(span, "_CHUNK_BYTES", 200)
        for initializer in INITIALIZERS:
            table = (te.Embedding if place.shard_over else nn.Embedding)(
                49, 3, **{"shard_over": place.shard_over} if place.shard_over else {}
            )
            torch.manual_seed(1)
            initializer(table.weight)
            found.append(
                te.retrieve(table, table_id=0)["parameters"] if place.shard_over else table.weight.data
            )
    return found


def test_nn_init_gives_a_sharded_table_the_rows_that_it_gives_torchs():
    torch.testing.assert_close(run("ranks", 3, initialize), [run_here(initialize)] * 3)


@torch.no_grad()
def by_hand(average, model):
    for old, new in zip(average.parameters(), model.parameters(), strict=True):
        old.copy_(0.75 * old + new / 4)
        old.mul_(0.5).add_(new.clone(), alpha=0.5)


def average(place, way):
    model = Model(place)
    if way == "by hand":
        averaged = copy.deepcopy(model)
        update = functools.partial(by_hand, averaged, model)
    else:
        ways = {"mean": {}, "lists": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5)}}
        wrapper = swa_utils.AveragedModel(model, **ways.get(way, {"avg_fn": swa_utils.get_ema_avg_fn(0.5)}))
        averaged, update = wrapper.module, functools.partial(wrapper.update_parameters, model)
    wrapped = te.distributed_data_parallel(model) if place.shard_over else model
    train(place, wrapped, OPTIMIZERS["ours"](model), range(6), after_step=update)  # which evicts
    return values(averaged)


@pytest.mark.parametrize("way", ["mean", "lists", "each", "by hand"])
def test_an_average_of_sharded_tables_is_that_of_one_process(way):
    torch.testing.assert_close(run("ranks", 3, average, way), [run_here(average, way)] * 3)


def drift_in_half_precision(place):
    table = te.Embedding.from_pretrained(
        torch.ones(200, 8), storage_dtype=torch.bfloat16, shard_over=place.shard_over
    )
    for _ in range(50):
        table.weight.add_(1e-3)  # far less than half of bfloat16's step
    with pytest.raises(RuntimeError, match="no rank has all"):
        table.weight.mul_(torch.ones(200, 1))
    return te.retrieve(table, table_id=0)["parameters"].mean().item()


def test_small_changes_to_a_sharded_table_in_half_precision_add_up():
    assert run("ranks", 2, drift_in_half_precision) == [pytest.approx(1.05, abs=0.003)] * 2
