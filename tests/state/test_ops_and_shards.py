"""Every Load and Retrieve op, and state that is spread over shards."""

import numpy as np
import pytest
import torch
from sharding.launch import Place, run
from state.training import build, flat, save_under_ddp, through_state_dicts, train, with_a_head
from support import assert_close, assert_same_bits

import torchtpuemb as te

OPS = [
    name.removeprefix("load_tpu_embedding_") for name in dir(te.ops) if name.startswith("load_tpu_embedding_")
]


@pytest.mark.parametrize("op", OPS)
def test_each_op_retrieves_what_its_partner_loaded(op):
    model, optimizer, _ = build(op.split("_parameters")[0])
    load, retrieve = (getattr(te.ops, f"{verb}_tpu_embedding_{op}") for verb in ("load", "retrieve"))
    optimizer.set_step(7)  # the ops have no argument for it

    def retrieved():
        result = retrieve(model, optimizer, 5, 3, table_id=0)
        return {"parameters": result} if isinstance(result, torch.Tensor) else result._asdict()

    tensors = {name: torch.rand(2, 4) for name in retrieved()}
    if "gradient_accumulators" in tensors:  # scratch space, which is idle between steps
        tensors["gradient_accumulators"] = torch.ones(2, 4, dtype=torch.int32).view(torch.float32)
    load(model, optimizer, *tensors.values(), 5, 3, table_name="a.b/c")

    weight = model.tables["a.b/c"].weight
    for name, state in {"parameters": weight, **optimizer.slots(weight)}.items():
        assert_same_bits(state[9:11], tensors[name])
    for name, tensor in retrieved().items():
        assert_same_bits(tensor, tensors[name])


def test_the_op_of_another_algorithm_is_refused():
    with pytest.raises(ValueError, match=r"'type'.*adam"):
        te.ops.retrieve_tpu_embedding_ftrl_parameters(*build("adam")[:2], 1, 0, table_name="type")


def test_a_shard_without_rows_is_empty_and_loads():
    model, optimizer, _ = build("adagrad")
    shard = {"table_name": "type", "num_shards": 9, "shard_id": 8}
    state = te.retrieve(model, optimizer, **shard)
    assert [tensor.shape for tensor in state.values()] == [(0, 4)] * 2
    before = flat(model, optimizer)
    te.load(model, optimizer, {name: tensor.numpy() for name, tensor in state.items()}, **shard)
    assert_same_bits(flat(model, optimizer), before)


def test_a_lone_bag_is_named_by_its_path():
    model = torch.nn.ModuleDict({"tower": with_a_head(Place())})
    assert_same_bits(te.retrieve(model, None, table_name="tower.0")["parameters"], model.tower[0].weight)


@pytest.mark.parametrize("cluster", [pytest.param(("mesh", 4), marks=pytest.mark.xla), ("ranks", 3)], ids=str)
def test_state_dicts_load_into_shards_and_need_no_other_rank(cluster):
    loaded, saved, shapes, shards = run(*cluster, through_state_dicts)[0]
    assert_same_bits(loaded, saved)
    assert list(shapes[0].values()) == [(13, 4), (7, 4)]
    assert shapes[2] == {"step": 2, "momenta": (7, 4), "velocities": (7, 4)}
    assert shards == {cluster[1]}


def test_a_model_saved_under_ddp_loads_without_it(tmp_path):
    expected = run("ranks", 2, save_under_ddp, tmp_path)[1]
    model = with_a_head(Place())
    for parameter in model.parameters():
        parameter.data.zero_()
    te.checkpoint.load(tmp_path, model)
    assert_close(model(torch.tensor([[1, 12]])), expected)


def test_a_checkpoint_of_another_shape_changes_nothing(tmp_path):
    te.checkpoint.save(tmp_path, te.EmbeddingCollection([te.Table("a.b/c", 13, 4), te.Table("type", 8, 4)]))
    model, optimizer, extra = build()
    train(model, optimizer, extra, range(1))
    before = flat(model, optimizer)
    with pytest.raises(ValueError, match=r"type.*\[8, 4\]"):
        te.checkpoint.load(tmp_path, model)
    assert_same_bits(flat(model, optimizer), before)


def test_settings_that_are_numpy_numbers_or_tensors_come_back(tmp_path):
    model = te.Embedding(3, 2)
    te.checkpoint.save(
        tmp_path, model, te.optim.Adam(model.parameters(), betas=(np.float64(0.5), torch.tensor(0.25)))
    )
    te.checkpoint.load(tmp_path, model, optimizer := te.optim.Adam(model.parameters()))
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.25)


def test_a_torch_optimizers_sparse_state_is_saved_and_its_kind_checked(tmp_path):
    model = te.Embedding(3, 2, sparse=True)
    saved, loaded = (torch.optim.SGD(model.parameters(), momentum=0.9) for _ in range(2))
    model(torch.tensor([1])).sum().backward()
    saved.step()
    te.checkpoint.save(tmp_path, model, saved, extra={"second": saved})
    te.checkpoint.load(tmp_path, model, loaded)
    assert loaded.state[model.weight]["momentum_buffer"].to_dense().tolist() == [[0, 0], [1, 1], [0, 0]]
    with pytest.raises(ValueError, match="was a SGD, not a Adam"):
        te.checkpoint.load(tmp_path, model, extra={"second": torch.optim.Adam(model.parameters())})


def test_lookups_from_before_a_load_are_not_counted_after_it(tmp_path):
    table = te.Embedding.from_pretrained(torch.full((3, 1), 9.0))
    optimizer = te.optim.FrequencyEstimator(table.parameters())
    te.checkpoint.save(tmp_path, table, optimizer)
    table(torch.tensor([2]))
    te.checkpoint.load(tmp_path, table, optimizer)
    optimizer.step()
    assert table.weight.tolist() == [[9]] * 3


def test_a_shard_can_be_loaded_from_the_tables_own_rows():
    table = te.Embedding.from_pretrained(torch.arange(6.0)[:, None])
    state = {"parameters": table.weight.detach()[2:5]}
    te.load(table, None, state, table_id=0, num_shards=2, shard_id=1)
    assert table.weight.flatten().tolist() == [0, 1, 2, 2, 3, 4]
