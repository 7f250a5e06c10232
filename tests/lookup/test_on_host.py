"""Tables that stay on the host give what device tables give."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from distributed import launch
from lightning.fabric.utilities.optimizer import _optimizer_to_device
from support import host, random_bags

import torchtpuemb as te
from torchtpuemb.backends import backend_of

FEATURES = [
    *(te.Feature(name, name) for name in ("user", "item", "tag", "word")),
    te.Feature("history", "item", max_sequence_length=3, keep="last"),
]


def collection(on_host, storage_dtype=None, **placement):
    """`word` stays on the device. One-hot `user` crosses as rows, and `item` and its history as sums."""
    torch.manual_seed(0)
    stored = {"on_host": on_host, "storage_dtype": storage_dtype}
    tables = [
        te.KeyedTable("user", 40, 3, evict="lru", admit_after=2, **stored),
        te.Table("item", 300, 4, "sqrtn", **stored),
        te.Table("tag", 5, 2, **stored),  # which has fewer rows than bags
        te.Table("word", 20, 4),
    ]
    return te.EmbeddingCollection(tables, FEATURES, **placement)


def batch_of(size):
    return {
        "user": torch.randint(25, (size,)) * 2**40,
        "item": torch.randint(300, (size, 9)),
        "tag": random_bags(5, size, weighted=True),
        "word": torch.randint(20, (size, 2)),
        "history": random_bags(300, size),
    }


def trained(place, on_host, storage_dtype=None, ahead=False, **settings):
    """The outputs and the state of steps with accumulation, and with clipping by the global norm."""
    model = collection(on_host, storage_dtype, device=place.device, shard_over=place.shard_over)
    optimizer, outputs = te.optim.Adagrad(model.parameters(), lr=0.1, **settings), []
    prepare = pickle.loads(pickle.dumps(model.preparer())) if ahead else dict
    torch.manual_seed(place.rank)
    for size in (12, 12, 7):
        for _ in range(2):
            out = model(prepare(batch_of(size)))
            vectors = torch.cat([out.concat(), out["history"].flatten(1)], 1)
            assert vectors.device.type == torch.device(place.device).type
            (vectors - 1).square().sum().backward()
            outputs.append(host(vectors))
        if not settings:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step(), optimizer.zero_grad()
    slots = [slot for weight in model.parameters() for slot in (weight, *optimizer.slots(weight).values())]
    assert [slot.is_cpu for slot in slots[:6]] == [on_host or vectors.is_cpu] * 6
    return outputs, te.retrieve_all(model, optimizer)


@pytest.mark.parametrize(
    "options", [{}, {"ahead": True}, {"gradient_accumulation_status": "DISABLED"}], ids=str
)
def test_training_gives_what_the_cpu_gives(device, options):
    expected = trained(launch.Place(), on_host=False, **options)
    torch.testing.assert_close(trained(launch.Place(device=device), on_host=True, **options), expected)


def test_and_so_it_does_in_half_precision(device):
    expected = trained(launch.Place(), False, torch.bfloat16)
    actual = trained(launch.Place(device=device), True, torch.bfloat16)
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=1e-3)


@launch.each_kind(4, 2)
def test_and_on_shards(cluster):
    ours, expected = (launch.run(*cluster, trained, on_host) for on_host in (True, False))
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize(
    "options", [{"mode": "max"}, {"max_norm": 0.5}, {"mode": "sum", "padding_idx": 1}], ids=str
)
def test_a_lone_bag_gives_what_torchs_gives(device, options):
    theirs, bags = torch.nn.EmbeddingBag(9, 3, include_last_offset=True, **options), random_bags(9, 6)
    ours = te.convert(copy.deepcopy(theirs), device=device, on_host=True)
    results = []
    for bag, optimizer in ((ours, te.optim.SGD), (theirs, torch.optim.SGD)):
        (out := bag(bags.values, bags.offsets)).square().sum().backward()
        optimizer(bag.parameters(), lr=0.1).step()
        results.append([host(out), host(bag.weight)])
    torch.testing.assert_close(*results)


def test_rows_and_slots_stay_when_the_model_and_the_optimizers_state_are_moved(device):
    table = te.Embedding(9, 2, on_host=True)
    optimizer, weight = te.optim.Adam(table.parameters()), table.weight
    for place in ("cpu", device, "cpu"):
        table.to(place).float()
        _optimizer_to_device(optimizer, torch.device(place))
        (out := table(torch.tensor([1, 2]))).sum().backward()
        optimizer.step(), optimizer.zero_grad()
        assert out.device == torch.device(place)
        assert table.weight is weight
        assert all(tensor.is_cpu for tensor in (weight, *optimizer.slots(weight).values()))


def test_a_checkpoint_goes_between_the_host_and_the_device_and_describe_tells_them_apart(device, tmp_path):
    source = collection(on_host=False, device=device)
    source(batch := batch_of(8)), source(batch)
    te.checkpoint.save(tmp_path, source)
    with torch.device("meta"):
        target = collection(on_host=True)
    assert (target.describe().host_bytes, target.describe().device_bytes) == (4 * (120 + 1200 + 10), 4 * 80)
    te.checkpoint.load(tmp_path, target.to_empty(device=device))
    torch.testing.assert_close(host(target.eval()(batch).concat()), host(source.eval()(batch).concat()))
    assert "float32 on host" in repr(target.describe())


def compiles_by_step(place):
    model, counts = collection(True, device=place.device, shard_over=place.shard_over), []
    optimizer, batch = te.optim.Adagrad(model.parameters()), batch_of(64)
    for _ in range(8):
        model(batch).concat().square().sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step(), optimizer.zero_grad()
        counts.append(model.describe().compiles)
    return counts


@pytest.mark.xla
@pytest.mark.parametrize("cluster", [("device", 1), ("mesh", 4)], ids=["device", "mesh"])
def test_compiles_end(cluster):
    (counts,) = launch.run(*cluster, compiles_by_step)
    assert 0 < counts[3] == counts[-1]


def test_an_unpickled_optimizers_slots_stay_too(device):
    table = te.Embedding(9, 2, on_host=True)
    (optimizer := te.optim.Adagrad(table.parameters())).slots(table.weight)["accumulators"].fill_(3)
    table, optimizer = pickle.loads(pickle.dumps((table, optimizer)))
    _optimizer_to_device(optimizer, device)
    slot = optimizer.slots(table.weight)["accumulators"]
    assert (slot.is_cpu, slot.sum()) == (True, 54)


def test_torchs_optimizers_are_refused():
    table = te.Embedding(9, 2, on_host=True)
    with pytest.raises(RuntimeError, match="cannot train a host table"):
        torch.optim.Adagrad(table.parameters()).step()


def test_a_tied_table_cannot_be_on_the_host():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 2), torch.nn.Linear(2, 5))
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="'0' is tied to '1'"):
        te.convert(model, on_host=True)
    assert type(model[0]) is torch.nn.Embedding


@pytest.mark.xla
@pytest.mark.parametrize(("bag_size", "rows", "most"), [(1, 10, 48), (20, 10, 48), (20, 100_000, 512)])
def test_what_crosses_is_the_distinct_rows_or_the_sums_whichever_are_fewer(bag_size, rows, most):
    bag = te.EmbeddingBag(rows, 8, mode="sum", device=te.xla_device(), on_host=True)
    backend = backend_of(bag._outputs.device)
    sending, fetching = (
        mock.patch.object(backend, name, wraps=getattr(backend, name)) for name in ("send", "fetch")
    )
    with sending as send, fetching as fetch:
        bag(torch.randint(rows, (512, bag_size))).sum().backward()
        assert not fetch.called  # so the backward pass has not waited for the device
        te.optim.SGD(bag.parameters()).step()
    crossed = [call.args[0] for call in (*send.call_args_list, *fetch.call_args_list)]
    lengths = [len(tensor) for tensor in crossed if tensor.is_floating_point()]
    assert len(lengths) == 2
    assert max(lengths) <= most
