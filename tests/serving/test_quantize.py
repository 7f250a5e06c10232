"""Tables that are served from fewer bytes."""

import io
import random
import subprocess
import sys

import pytest
import torch
from distributed import launch
from support import assert_close, assert_same_bits, dense_lookup, host, random_bags
from torch import nn
from torch.export import Dim
from torch.utils._python_dispatch import TorchDispatchMode

import torchtpuemb as te
from torchtpuemb.serving import packing

KINDS = ["int8", "int4", "float16"]
each_kind = pytest.mark.parametrize("quantize", KINDS)


def rows_as_served(values, quantize):
    return te.export(te.Embedding.from_pretrained(values), quantize=quantize)(torch.arange(len(values)))


def assert_nearest_level(found, values, quantize):
    """No value is further from its row's levels than half a step, and a little for rounding."""
    values = values.double()
    size = values.abs().amax(1, keepdim=True)
    span = values.amax(1, keepdim=True) - values.amin(1, keepdim=True)
    allowed = {
        "int8": span / 510 + size * 1e-6 + 1e-44,
        "int4": span / 29.9 + size * 4e-5 + 6e-8,
        "float16": values.abs() * 2**-11 + 3e-8,
    }[quantize]
    assert ((found - values).abs() <= allowed).all()


@each_kind
@pytest.mark.parametrize("dim", [1, 2, 3, 5, 8, 15, 33, 64, 129])
def test_each_value_gets_its_nearest_level(quantize, dim):
    sizes = [1e-42, 1e-30, 1e-6, 1e-3, 1, 1e3, *[1e20, 1e37] * (quantize == "int8")]
    rows = [torch.randn(8, dim) * size + shift * size for size in sizes for shift in (0, -5)]
    rows.append(torch.randn(64, dim) / 4 + torch.randn(64, 1) * 1000)  # closer than float16's steps
    constants = torch.tensor([0, 0.1, -7.3, 65504, -65504])[:, None].expand(-1, dim)
    values = torch.cat([constants, torch.linspace(-65504, 65504, dim)[None], *rows])
    found = rows_as_served(values, quantize)
    assert (found.dtype, found.is_contiguous()) == (torch.float32, True)
    assert_nearest_level(found, values, quantize)
    assert not found[0].any()


@each_kind
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 3e38])
def test_a_value_that_cannot_be_held_is_named(quantize, bad):
    model = te.EmbeddingCollection([te.Table("item", 9, 16)])
    model.tables["item"].weight.data[7, 3] = bad
    with pytest.raises(ValueError, match=f"table 'item': id 7 has the value .*quantize='{quantize}'"):
        te.export(model, quantize=quantize)


def test_another_kind_is_refused():
    with pytest.raises(ValueError, match="'int8', 'int4', 'float16', not 'int2'"):
        te.export(te.Embedding(3, 4), quantize="int2")


def test_padding_reads_nothing_of_a_row_that_is_not_finite():
    model = te.EmbeddingCollection([te.Table("t", 4, 2)], [te.Feature("t", "t", padding_id=-1)])
    model.tables["t"].weight.data[0] = torch.nan
    batch = {"t": te.Bags(torch.tensor([[1, -1], [-1, -1]]), weights=torch.tensor([[2, torch.nan], [1, 1]]))}
    assert_close(te.export(model)(batch)["t"], torch.stack([model.tables["t"].weight[1], torch.zeros(2)]))


def collection(dim, combiner, padding_id, start=None):
    features = [
        te.Feature("bag", "t", padding_id=padding_id),
        te.Feature("folded", "t", padding_id=padding_id, bags_per_example=(2,)),
        te.Feature("sequence", "t", padding_id=padding_id, max_sequence_length=3, keep="last"),
        te.Feature("each", "t", padding_id=padding_id, combine=False),
    ]
    return te.EmbeddingCollection([te.Table("t", 12, dim, combiner, initializer=start)], features)


@pytest.mark.parametrize("quantize", [None, *KINDS])
def test_random_lookups_give_what_training_does_from_the_rounded_rows(quantize):
    draw = random.Random(0)
    for _ in range(60):
        options = draw.choice([7, 16]), draw.choice(["sum", "mean", "sqrtn"]), draw.choice([None, 3, -1])
        values = torch.randn(12, options[0]) * (size := draw.choice([1, 100]))
        served = te.export(collection(*options, values), quantize=quantize)
        reference = collection(*options, rows_as_served(values, quantize))
        bags = random_bags(12, 6)
        if shape := draw.choice([None, None, (6,), (6, 1), (6, 4), (2, 3, 2), (6, 0)]):
            bags = te.Bags(torch.randint(12, (*shape, 2))[..., 0])  # which is not contiguous
        bags.values[bags.values == 3] = options[2] or 3
        weights = (torch.rand(*bags.values.shape, 2) * 3 - 1)[..., 0] if draw.random() < 0.5 else None
        batch = dict.fromkeys(["bag", "folded"], te.Bags(bags.values, bags.offsets, weights))
        batch |= {"sequence": bags, "each": bags.values.int()}
        found, expected = type(served).forward(served, batch), reference(batch)
        for name in batch:
            assert_close(
                found[name], expected[name], rtol=1.5e-3 if quantize == "float16" else 1e-3, atol=1e-4 * size
            )
            assert_same_bits(found.mask(name), expected.mask(name))


@each_kind
@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn", "max"])
@pytest.mark.parametrize("padding_idx", [None, 2])
def test_a_lone_bag_gives_what_training_does_from_the_rounded_rows(quantize, mode, padding_idx):
    values, options = torch.randn(9, 7) - 1, {"mode": mode, "padding_idx": padding_idx}
    served = te.export(te.EmbeddingBag.from_pretrained(values, **options), quantize=quantize)
    reference = te.EmbeddingBag.from_pretrained(rows_as_served(values, quantize), **options)
    bags, nothing = random_bags(9, 30, weighted=mode != "max"), te.Bags.from_lists([[], []])
    nested = torch.nested.nested_tensor_from_jagged(bags.values, bags.offsets)
    for given in [bags], [nothing], [nested], [bags.values, bags.offsets[:-1], bags.weights]:
        assert_close(served(*given), reference(*given), rtol=1.5e-3)


def test_float16_gives_large_sums_and_weights_or_says_why_not():
    def served(value):
        bag = te.EmbeddingBag.from_pretrained(torch.full((2, 4), value), mode="sum")
        return te.export(bag, quantize="float16")

    ids = torch.zeros(1, 5000, dtype=torch.int64)
    assert served(1024.0)(ids).tolist() == [[5000 * 1024] * 4]
    assert served(2.0)(ids[:, :1], None, torch.tensor([[1e6]])).tolist() == [[2e6] * 4]
    with pytest.raises(RuntimeError, match="beyond the range of float16"):
        served(16.0)(ids)


@pytest.mark.parametrize("quantize", [None, *KINDS])
def test_a_program_refuses_bad_ids_and_offsets(quantize):
    served = te.export(te.EmbeddingCollection([te.Table("t", 9, 16)]), quantize=quantize)
    example = {"t": (torch.arange(3), torch.tensor([0, 1, 3]))}
    program = torch.export.export(served, (example,)).module()
    for offsets in [0, 1, 2], [1, 1, 3], [0, 4, 3], [0, 1, 9], [-1, 1, 2]:
        with pytest.raises(RuntimeError, match="feature 't': offsets must rise"):
            program({"t": (torch.arange(3), torch.tensor(offsets))})
    for outside in 9, -1:
        with pytest.raises((RuntimeError, IndexError), match=r"(?i)index"):
            served({"t": torch.tensor([outside])})
        with pytest.raises((RuntimeError, IndexError), match=r"(?i)index"):
            program({"t": (torch.tensor([0, outside, 1]), example["t"][1])})
    with pytest.raises(TypeError, match="ids must be integers"):
        served({"t": torch.rand(3)})


@pytest.mark.parametrize("quantize", [None, *KINDS])
def test_a_program_takes_strided_inputs_though_its_example_was_not(quantize):
    served = te.export(te.EmbeddingCollection([te.Table("t", 9, 16)]), quantize=quantize)
    bags = random_bags(9, 6, weighted=True)
    plain = bags.values, bags.offsets, bags.weights
    strided = tuple(torch.stack([part, part * 0], 1)[:, 0] for part in plain)
    program = torch.export.export(served, ({"t": plain},)).module()
    assert_close(program({"t": strided})["t"], served({"t": plain})["t"])


def file_size(model, quantize):
    program = torch.export.export(te.export(model, quantize=quantize), ({"t": torch.arange(3)},))
    torch.export.save(program, file := io.BytesIO())
    return len(file.getvalue())


def test_the_files_are_as_small_as_promised():
    model = te.EmbeddingCollection([te.Table("t", 20_000, 64)])
    whole = file_size(model, None)
    assert whole < 1.01 * 4 * 20_000 * 64
    for quantize, share in {"int8": 0.3, "int4": 0.17, "float16": 0.51}.items():
        assert file_size(model, quantize) < share * whole


def test_a_table_stays_float32_where_that_is_smaller():
    model = nn.Sequential(te.Embedding(9, 16), nn.Linear(16, 9, bias=False))
    model[1].weight = model[0].weight
    served = te.export(model, quantize="int8")
    assert served[0].weight is served[1].weight
    assert_close(served(torch.arange(9)), model(torch.arange(9)))
    assert_same_bits(rows_as_served(narrow := torch.randn(9, 2), "int8"), narrow)


@each_kind
def test_max_norm_and_the_models_type_are_kept(quantize):
    table = te.Embedding(9, 16, max_norm=1.0, dtype=torch.float64)
    found = te.export(table, quantize=quantize)(torch.arange(9))
    assert found.dtype is torch.float64
    assert_nearest_level(found, table(torch.arange(9)), quantize)
    assert te.export(table.bfloat16(), quantize=quantize)(torch.arange(9)).dtype is torch.bfloat16


class LargestFloats(TorchDispatchMode):
    """The size of the largest new float32 tensor on the host."""

    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        is_new = type(result) is torch.Tensor and not operation.is_view and not operation._schema.is_mutable
        if is_new and result.dtype is torch.float32 and result.is_cpu:
            self.size = max(self.size, result.numel())
        return result


KEYS = torch.randperm(300, generator=torch.Generator().manual_seed(0)) * 10**12 - 7


def every_kind_of_table(place, watch=False):
    tables = [
        te.Table("plain", 300, 8),
        te.Table("half", 300, 8, storage_dtype=torch.bfloat16),
        te.Table("host", 300, 8, on_host=True),
        te.KeyedTable("keyed", 400, 8),
    ]
    model = te.EmbeddingCollection(tables, device=place.device, shard_over=place.shard_over)
    te.load(model, None, {"parameters": torch.randn(300, 8)}, table_name="keyed", ids=KEYS)
    batch = dict.fromkeys(["plain", "half", "host"], torch.arange(300)) | {"keyed": KEYS}
    expected = {
        name: te.retrieve(model, table_name=name, ids=ids)["parameters"] for name, ids in batch.items()
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_CHUNK_VALUES", 128 * 8)
        served = te.export(model, quantize="int8")
        if watch:
            with LargestFloats() as largest:
                te.export(model, quantize="int8")
            assert 0 < largest.size <= 128 * 8
    for name, found in served(batch).items():
        assert_nearest_level(found, expected[name], "int8")
    assert not served({"keyed": torch.tensor([5, 2**63 - 1])})["keyed"].any()


def test_every_kind_of_table_is_quantized_in_chunks(device):
    every_kind_of_table(launch.Place(None, device), watch=device.type == "cpu")


@pytest.mark.parametrize("cluster", [("ranks", 2), pytest.param(("mesh", 4), marks=pytest.mark.xla)], ids=str)
def test_sharded_tables_are_quantized_in_chunks(cluster):
    launch.run(*cluster, every_kind_of_table, cluster[0] == "ranks")


SERVE = """
import sys, torch
sys.modules["torchtpuemb"] = None  # importing it now fails
batch = torch.load("batch.pt")
torch.save({name: torch.export.load(f"{name}.pt2").module()(batch)["t"] for name in sys.argv[1:]}, "out.pt")
"""


def test_quantized_programs_run_without_the_library(tmp_path):
    model = te.EmbeddingCollection([te.Table("t", 20, 15, "sqrtn")])
    example, bags = (random_bags(20, size, weighted=True) for size in (5, 11))
    for quantize in KINDS:
        program = torch.export.export(
            te.export(model, quantize=quantize),
            ({"t": (example.values, example.offsets, example.weights)},),
            dynamic_shapes=[{"t": ({0: Dim.DYNAMIC},) * 3}],
        )
        te.serving.save(program, tmp_path / f"{quantize}.pt2")
    torch.save({"t": (bags.values, bags.offsets, bags.weights)}, tmp_path / "batch.pt")
    subprocess.run([sys.executable, "-c", SERVE, *KINDS], cwd=tmp_path, check=True, capture_output=True)
    found = torch.load(tmp_path / "out.pt")
    for quantize in KINDS:
        rows = rows_as_served(host(model.tables["t"].weight), quantize)
        assert_close(found[quantize], dense_lookup(rows, bags, "sqrtn"))
