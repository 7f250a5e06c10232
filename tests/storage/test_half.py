"""Tables in half precision, against float32 ones that hold the same values."""

import copy
import functools
import io
import math

import numpy as np
import pytest
import torch
from support import assert_close, assert_same_bits, host, random_bags, tensor_backend_on_the_cpu

import torchtpuemb as te
from torchtpuemb.optim._generated import CLASSES
from torchtpuemb.storage.view import span_of

BF16, F16 = torch.bfloat16, torch.float16
in_both = pytest.mark.parametrize("dtype", [BF16, F16], ids=["bfloat16", "float16"])


def table_of(values, dtype, device="cpu"):
    return te.Embedding.from_pretrained(values.clone(), freeze=False, storage_dtype=dtype, device=device)


def assigned(wanted, dtype, device="cpu", steps=1):
    """The rows after steps that set each to `wanted`."""
    table = table_of(torch.zeros_like(wanted), dtype, device)
    optimizer = te.optim.Assign(table.parameters())
    for _ in range(steps):
        table(torch.arange(len(wanted))).backward(wanted.to(device))
        optimizer.step(), optimizer.zero_grad()
    return host(table.weight)


def spacing(values, dtype):
    """The distance between the two values of `dtype` around each."""
    limits = torch.finfo(dtype)
    return limits.eps * 2 ** values.double().abs().clamp(min=limits.tiny).log2().floor()


def assert_is_a_neighbour(actual, exact, dtype):
    actual, exact = host(actual), host(exact)
    assert torch.equal(actual.to(dtype).float(), actual)
    assert ((actual - exact).abs() <= spacing(exact, dtype) + 1e-6 * (1 + exact.abs())).all()


def wide_range(rows, dim):
    return torch.randn(rows, dim) * 10 ** torch.empty(rows, dim).uniform_(-9, 4)


@in_both
@pytest.mark.parametrize("dim", [3, 150])
def test_each_value_goes_to_one_of_its_neighbours_and_every_back_end_chooses_alike(device, dtype, dim):
    wanted = wide_range(40, dim)
    rounded = assigned(wanted, dtype, device)
    below = (wanted / spacing(wanted, dtype)).floor() * spacing(wanted, dtype)
    assert ((rounded == below) | (rounded == below + spacing(wanted, dtype))).all()
    with tensor_backend_on_the_cpu():
        assert_same_bits(rounded, assigned(wanted, dtype))


@in_both
@pytest.mark.parametrize("value", [1.0001, -300.07, 2e-8, -3.1e-5])
@pytest.mark.slow
def test_rounding_is_right_on_average_over_ids_over_columns_and_over_steps(dtype, value):
    tolerance = 4 * float(spacing(torch.tensor(value), dtype)) / 2 / math.sqrt(4000)
    for shape in [(4000, 1), (1, 4000)]:
        assert assigned(torch.full(shape, value), dtype).double().mean() == pytest.approx(
            value, abs=tolerance
        )
    table, seen = table_of(torch.zeros(1, 1), dtype), []
    for _ in range(4000):
        te.optim.functional.apply(te.optim.Assign, table.weight, ([0], torch.tensor([[value]])))
        seen.append(table.weight.item())
    assert sum(seen) / 4000 == pytest.approx(value, abs=tolerance)


@in_both
@pytest.mark.parametrize(
    "how", ["one optimizer", "a new one each time", "torch's", "fused", "an average", "by index"]
)
def test_updates_far_below_the_spacing_add_up(dtype, how):
    table, gap = table_of(torch.ones(64, 64), dtype), torch.finfo(dtype).eps
    kinds = {"torch's": torch.optim.SGD, "fused": functools.partial(torch.optim.SGD, fused=True)}
    optimizer, rows = kinds.get(how, te.optim.SGD)(table.parameters(), lr=gap / 50), table.weight.detach()
    for _ in range(100):
        if how == "an average":
            rows.copy_(rows + gap / 50)
            continue
        if how == "by index":
            rows[:] = rows[torch.arange(64)] + gap / 50
            continue
        (-table(torch.arange(64)).sum()).backward()
        (te.optim.SGD(table.parameters(), lr=gap / 50) if how.startswith("a new") else optimizer).step()
        table.zero_grad()
    assert (host(table.weight).mean() - 1) / gap == pytest.approx(2, abs=0.1)


@in_both
def test_only_what_was_not_finite_is_not_finite(device, dtype):
    largest = torch.finfo(dtype).max
    wanted = torch.tensor([[largest * 1.001, -3.4e38, largest, math.inf, -math.inf, math.nan, 0]])
    expected = torch.tensor([[largest, -largest, largest, math.inf, -math.inf, math.nan, 0]])
    torch.testing.assert_close(assigned(wanted, dtype, device), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("way", ["checkpoint", "te.load", "state_dict", "parameters", "pretrained"])
def test_a_value_beyond_float16_is_refused_and_nothing_changes(way, tmp_path):
    source, table = te.Embedding(3, 2), te.Embedding(3, 2, storage_dtype=F16)
    source.weight.data[2, 1], before = -70_000, host(table.weight)
    te.checkpoint.save(tmp_path, source)
    with pytest.raises((ValueError, RuntimeError), match=r"size 70000.*bfloat16"):
        {
            "checkpoint": lambda: te.checkpoint.load(tmp_path, table),
            "te.load": lambda: te.load(table, None, te.retrieve(source, None, table_id=0), table_id=0),
            "state_dict": lambda: table.load_state_dict(source.state_dict()),
            "parameters": lambda: table.load_state_dict(source.state_dict(keep_vars=True)),
            "pretrained": lambda: table_of(source.weight.detach(), F16),
        }[way]()
    assert_same_bits(table.weight, before)


def twins(dtype, device):
    """A collection with tables of two precisions and one width, and a float32 one with the same values."""

    def collection(dtype, device):
        tables = [te.Table(name, 23, 5, storage_dtype=dtype) for name in "ab"]
        return te.EmbeddingCollection([*tables, te.Table("c", 9, 5, "sum")], device=device)

    ours, plain = collection(dtype, device), collection(None, "cpu")
    plain.load_state_dict({name: host(value) for name, value in ours.state_dict().items()})
    return ours, plain


def step_both(models, kind, **settings):
    batch = {
        "a": random_bags(12, 6, weighted=True),
        "b": torch.randint(12, (6, 2)),
        "c": torch.randint(9, (6,)),
    }
    outputs = []
    for model in models:
        outputs.append(model(batch).concat())
        (outputs[-1] - 1).square().sum().backward()
        kind(model.parameters(), **settings).step()
    assert outputs[0].dtype is torch.float32
    assert_close(*outputs)


@pytest.mark.parametrize("name", CLASSES)
def test_a_step_of_any_optimizer_is_the_float32_step_rounded(device, name):
    dtype = BF16 if len(name) % 2 or name == "frequency_estimator" else F16
    ours, plain = twins(dtype, device)
    before = host(ours.tables["a"].weight)
    step_both([ours, plain], CLASSES[name])
    for table in "ab":
        assert_is_a_neighbour(ours.tables[table].weight, plain.tables[table].weight, dtype)
    assert_close(ours.tables["c"].weight, plain.tables["c"].weight)
    assert_same_bits(host(ours.tables["a"].weight)[12:], before[12:])


@in_both
@pytest.mark.parametrize(
    "settings", [{"use_non_lazy_adam": True, "weight_decay_factor": 0.1}, {"clipping_limits": (0, 0.3)}]
)
def test_so_is_one_with_other_settings(device, dtype, settings):
    ours, plain = twins(dtype, device)
    step_both([ours, plain], te.optim.Adam, lr=0.1, **settings)
    assert_is_a_neighbour(ours.tables["b"].weight, plain.tables["b"].weight, dtype)


@in_both
def test_a_tied_table_trains_and_rows_without_a_gradient_keep_their_bits(device, dtype):
    start = torch.randn(8, 4).to(dtype).float()
    start[7] = -0.0
    tables = table_of(start, dtype, device), table_of(start, None)
    for table in tables:
        (table(torch.tensor([0, 1])) @ table.weight[:5].T).square().sum().backward()
        te.optim.Adagrad(table.parameters(), lr=0.1, weight_decay_factor=0.1).step()
    assert_is_a_neighbour(tables[0].weight, tables[1].weight, dtype)
    assert_same_bits(host(tables[0].weight)[5:].view(torch.int32), start[5:].view(torch.int32))


def keyed_model(dtype, device):
    torch.manual_seed(0)
    tables = [
        te.KeyedTable("k", 16, 4, evict="lru", storage_dtype=dtype),
        te.Table("t", 30, 4, storage_dtype=dtype),
    ]
    model = te.EmbeddingCollection(tables, device=device)
    return model, te.optim.RowWiseAdagrad(model.parameters(), lr=0.01)


def train(model, optimizer, steps):
    for step in steps:
        ids = torch.arange(8) * (step + 1) % 30
        (model({"k": ids * 10**12, "t": ids}).concat() - 1).square().sum().backward()
        optimizer.step(), optimizer.zero_grad()
    return {name: state["parameters"] for name, state in te.retrieve_all(model).items()}


@pytest.mark.parametrize("way", ["checkpoint", "state_dict", "state_dict, assigned", "deepcopy", "pickle"])
def test_a_resumed_run_repeats_exactly(device, way, tmp_path):
    unbroken = train(*keyed_model(BF16, device), range(6))
    train(*(first := keyed_model(BF16, device)), range(3))
    if way == "checkpoint":
        te.checkpoint.save(tmp_path, *first)
        te.checkpoint.load(tmp_path, *(second := keyed_model(BF16, device)))
    elif way == "state_dict":
        torch.save([part.state_dict() for part in first], tmp_path / "file")
        for part, state in zip(
            second := keyed_model(BF16, device), torch.load(tmp_path / "file"), strict=True
        ):
            part.load_state_dict(state)
    elif way == "state_dict, assigned":
        torch.save([part.state_dict() for part in first], tmp_path / "file")
        weights, slots = torch.load(tmp_path / "file")
        model, _ = keyed_model(BF16, "meta")
        model.load_state_dict(weights, assign=True)
        second = model.to(device), te.optim.RowWiseAdagrad(model.parameters())
        second[1].load_state_dict(slots)
    elif way == "pickle":
        torch.save(first, tmp_path / "file")
        second = torch.load(tmp_path / "file", weights_only=False)
    else:
        second = copy.deepcopy(first)
    torch.testing.assert_close(train(*second, range(3, 6)), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("saved", [None, BF16, F16])
@pytest.mark.parametrize("loaded", [None, BF16, F16])
@pytest.mark.parametrize("way", ["checkpoint", "state_dict", "assign"])
def test_state_loads_between_precisions_as_the_nearest_values(saved, loaded, way, tmp_path):
    source, target = (te.EmbeddingBag(500, 8, storage_dtype=dtype) for dtype in (saved, loaded))
    if way == "checkpoint":
        te.checkpoint.save(tmp_path, source)
        te.checkpoint.load(tmp_path, target)
    else:
        torch.save(source.state_dict(), tmp_path / "file")
        target.load_state_dict(torch.load(tmp_path / "file"), assign=way == "assign")
    assert_same_bits(target.weight, host(source.weight).to(loaded or torch.float32).float())
    assert span_of(target.weight).stack.storage_dtype is (loaded or torch.float32)


def test_rows_take_half_the_bytes_in_memory_and_in_files(device, tmp_path):
    sizes = {}
    for dtype in (None, BF16):
        table, file = te.Embedding(2**15, 64, storage_dtype=dtype, device=device), io.BytesIO()
        te.checkpoint.save(folder := tmp_path / str(dtype), table)
        torch.save(
            {name: value.cpu() if dtype is None else value for name, value in table.state_dict().items()},
            file,
        )
        on_disk = sum(path.stat().st_size for path in folder.iterdir())
        sizes[dtype] = [
            span_of(table.weight).stack.shard_bytes,
            table.describe().device_bytes,
            on_disk,
            file.tell(),
        ]
    assert sizes[BF16] == pytest.approx([size / 2 for size in sizes[None]], rel=0.15)


def test_the_precision_survives_moves_and_casts_and_a_conversion(device):
    with torch.device("meta"):
        planned = te.Embedding(6, 2, storage_dtype=F16)
    converted = te.convert(torch.nn.Embedding(6, 2), storage_dtype=F16)
    before = host(converted.weight)
    for table in (planned.to_empty(device=device), converted.to(device).bfloat16().float()):
        assert (span_of(table.weight).stack.storage_dtype, table.weight.device) == (F16, device)
    assert_same_bits(converted.weight, before)
    assert_same_bits(te.export(converted)(torch.arange(6)), before)
    with pytest.raises(TypeError, match=r"stored as torch\.float16"):
        converted.double()


def test_a_change_to_a_copy_of_the_rows_is_refused_and_one_to_the_weight_is_kept():
    table = table_of(torch.ones(4, 2), BF16)
    with pytest.raises(RuntimeError, match="half-precision"):
        table.weight.data[1].zero_()
    for array in (table.weight.data.numpy(), np.asarray(table.weight.data), table.weight.data[0].numpy()):
        with pytest.raises(ValueError, match="read-only"):
            array[1] = 0
    table.weight.data[1] = 0
    assert table.weight.sum(1).tolist() == [2, 0, 2, 2]


@pytest.mark.parametrize("index", [-2, slice(1, 4), [3, 0], torch.tensor([5, -6]), np.array([2])], ids=str)
def test_indexing_by_rows_reads_and_writes_only_those(device, index, monkeypatch):
    plain = torch.arange(12.0).view(6, 2)
    rows = table_of(plain, BF16, device).weight.detach()
    with monkeypatch.context() as patch:
        patch.setattr(type(rows), "read", lambda self: pytest.fail("the whole table was read"))
        assert_same_bits(rows[index], plain[index])
        rows[index] = plain[index] = torch.tensor([-1.0, 0.5])
    assert_same_bits(rows, plain)


def test_a_transposed_or_reshaped_weight_has_the_right_values(device):
    plain = torch.arange(12.0).view(6, 2)
    rows = table_of(plain, BF16, device).weight.detach()
    for view in (torch.t, torch.flatten, lambda x: x.T, lambda x: x.permute(1, 0), lambda x: x.view(3, 4)):
        assert_same_bits(view(rows) + 0, view(plain))


def test_a_float32_parameter_cannot_be_assigned():
    table = te.Embedding(3, 2, storage_dtype=BF16)
    table.weight = torch.nn.Parameter(torch.ones(3, 2))
    with pytest.raises(RuntimeError, match=r"has a storage_dtype.*weight\.copy_"):
        table(torch.tensor([0]))


def test_another_type_is_refused():
    with pytest.raises(ValueError, match=r"storage_dtype must be one of None, torch\.bfloat16"):
        te.Table("t", 3, 2, storage_dtype=torch.int8)
