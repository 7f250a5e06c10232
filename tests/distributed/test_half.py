"""Tables in half precision round alike on any number of shards, and their rows travel as they are stored."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed import launch

import torchtpuemb as te
from torchtpuemb.storage.view import exchange_of


def assigned(place, dtype, folder):
    """The state after steps whose float32 results are exact, with a checkpoint between; and what was sent."""
    tables = [
        te.Table("a", 101, 5, "sum", storage_dtype=dtype),
        te.KeyedTable("k", 64, 5, storage_dtype=dtype),
    ]
    values = torch.randn(48, 10)[place.share(48)] * place.ranks  # ranks average their gradients
    ids, sent = torch.randperm(101)[:48][place.share(48)], []
    for step in range(3):
        model = te.EmbeddingCollection(tables, device=place.device, shard_over=place.shard_over)
        if step:
            te.checkpoint.load(folder, model)
        exchange = exchange_of(model.tables["a"].weight)
        with mock.patch.object(exchange, "all_to_all", wraps=exchange.all_to_all) as moved:
            model({"a": ids, "k": ids * 999}).concat().backward(values.to(place.device))
        sent += [call.args[0].dtype for call in moved.call_args_list]
        te.optim.Assign(model.parameters()).step()
        te.checkpoint.save(folder, model)
    return te.retrieve_all(model), sent


@launch.each_kind(4, 2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def test_shards_give_the_bits_of_one_cpu(cluster, dtype, tmp_path):
    expected, _ = launch.run_here(assigned, dtype, tmp_path / "one")
    for state, sent in launch.run(*cluster, assigned, dtype, tmp_path / "shards"):
        torch.testing.assert_close(state, expected, rtol=0, atol=0)
        assert sent == [dtype, torch.float32] * 3


def replica(place):
    torch.manual_seed(place.rank)
    bag = te.EmbeddingBag(30, 4, storage_dtype=torch.bfloat16)
    if place.rank == 0:  # as if it alone had loaded a checkpoint
        bag.load_state_dict(bag.state_dict() | {"rounding_state": torch.tensor(77)})
    model, optimizer = te.distributed_data_parallel(bag), te.optim.SGD(bag.parameters(), lr=0.01)
    start = bag.weight.detach().clone()
    for _ in range(3):
        model(torch.randint(30, (8, 3))).sum().backward()
        optimizer.step(), optimizer.zero_grad()
    return bag.weight.detach() - start


def test_replicas_under_ddp_stay_equal():
    first, second = launch.run("ranks", 2, replica)
    assert first.any()
    assert torch.equal(first, second)


def summed_over_ranks(place):
    table = te.Embedding.from_pretrained(torch.full((3, 2), place.rank + 1.0), storage_dtype=torch.bfloat16)
    dist.all_reduce(table.weight.data)
    dist.all_reduce(table.weight.data, async_op=True).wait()
    return table.weight.flatten().tolist()


def test_a_collective_call_changes_the_table_and_not_a_copy():
    assert launch.run("ranks", 2, summed_over_ranks) == [[6] * 6] * 2
