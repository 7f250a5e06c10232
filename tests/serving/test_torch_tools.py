"""An exported model under torch's own tools, and as a module."""

import copy
import io
import pickle
from collections import OrderedDict

import pytest
import torch
from serving.full_disk import room_for
from support import assert_close, assert_same_bits, random_bags
from torch import nn
from torch.export import Dim

import torchtpuemb as te
from torchtpuemb._paths import as_path, names_in

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")

IDS = torch.tensor([[1, 2, 3], [4, 0, 1]])


def reloaded(module):
    return pickle.loads(pickle.dumps(module))


def program_of(module, *example, **options):
    return torch.export.export(module, example, **options)


TOOLS = {
    "fx": torch.fx.symbolic_trace,
    "trace": lambda module: torch.jit.trace(module, IDS[:1]),
    "compile": lambda module: torch.compile(module, backend="aot_eager", fullgraph=True),
    "strict export": lambda module: program_of(module, IDS, strict=True).module(),
    "decompositions": lambda module: program_of(module, IDS).run_decompositions().module(),
    "deepcopy": copy.deepcopy,
    "pickle": reloaded,
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "tool", [pytest.param(tool, marks=[needs_jit] * (tool == "trace")) for tool in TOOLS]
)
@pytest.mark.parametrize("quantize", [None, "int4", "float16"])
def test_a_bag_goes_through_a_tool(tool, quantize):
    model = nn.Sequential(te.EmbeddingBag(9, 16, padding_idx=0), nn.Linear(16, 2))
    served = te.export(model, quantize=quantize)
    torch.compiler.reset()
    assert_close(TOOLS[tool](served)(IDS), served(IDS))


@needs_jit
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_converted_bag_is_scripted(mode):
    stock = nn.Sequential(nn.EmbeddingBag(9, 4, mode=mode), nn.Linear(4, 2))
    served, ragged = te.export(te.convert(copy.deepcopy(stock))), (IDS[0], torch.tensor([0, 1]))
    assert_close(torch.jit.script(served)(IDS), stock(IDS))
    assert_close(torch.jit.script(served[0])(*ragged), stock[0](*ragged))
    assert_close(served(te.Bags(IDS)), stock(IDS))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_converted_bag_is_torchs_own_and_still_takes_what_ours_does(mode):
    stock = nn.Sequential(nn.EmbeddingBag(9, 4, mode=mode), nn.Linear(4, 2))
    served = te.export(ours := te.convert(copy.deepcopy(stock)))
    assert type(served[0]) is nn.EmbeddingBag
    assert list(served.state_dict()) == list(stock.state_dict())
    bags = random_bags(9, 7, weighted=mode != "max")
    for module in (served, reloaded(served), copy.deepcopy(served)):
        assert_close(module(bags), ours(bags))
        assert_close(module(IDS[None]), ours(IDS[None]))
    if mode != "max":
        weights = torch.rand(2, 3, dtype=torch.float64)
        assert_close(served[0](IDS, per_sample_weights=weights), ours[0](IDS, per_sample_weights=weights))


@pytest.mark.parametrize("kind", [nn.EmbeddingBag, nn.Embedding])
def test_torchs_quantization_takes_a_converted_table_as_it_takes_its_own(kind):
    quantization = pytest.importorskip("torch.ao.quantization")
    stock = nn.Sequential(kind(9, 16))
    ours, theirs = (
        quantization.quantize_dynamic(model, {kind: quantization.float_qparams_weight_only_qconfig})[0]
        for model in (te.export(te.convert(copy.deepcopy(stock))), stock)
    )
    assert type(ours) is type(theirs) is not kind
    assert_same_bits(ours(IDS), theirs(IDS))


class Ragged(nn.Module):
    """Layers after a lookup of ragged bags."""

    def __init__(self, kind):
        super().__init__()
        features = [
            te.Feature("bag", "t", padding_id=2),
            te.Feature("few", "t", max_sequence_length=2, keep="last"),
        ]
        self.tables = {
            "bag": te.EmbeddingBag(9, 16),
            "collection": te.EmbeddingCollection([te.Table("t", 9, 16)], features),
        }[kind]
        self.head = nn.Sequential(nn.Linear(16, 3), nn.LayerNorm(3))

    def forward(self, values, offsets):
        bags = te.Bags(values, offsets)
        if hasattr(self.tables, "mode"):
            return self.head(self.tables(bags))
        out = self.tables({"bag": bags, "few": bags})
        return self.head(out.concat() * out.mask("bag")[:, None] + out["few"].sum(1))


@pytest.mark.parametrize("kind", ["bag", "collection"])
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_program_with_open_sizes_serves_a_single_ragged_example(kind, quantize):
    served, example = te.export(Ragged(kind), quantize=quantize), random_bags(9, 6)
    sizes = {"values": {0: Dim.DYNAMIC}, "offsets": {0: Dim.DYNAMIC}}
    program = program_of(served, example.values, example.offsets, dynamic_shapes=sizes).module()
    for lists in ([[3, 4]], [[5]], [[]], [[1], [], [2, 8, 8]]):
        bags = te.Bags.from_lists(lists)
        assert_close(program(bags.values, bags.offsets), served(bags.values, bags.offsets))


class Mixed(nn.Module):
    """Joins ragged bags to inputs of other kinds, so that the length of the offsets follows from theirs."""

    def __init__(self):
        super().__init__()
        self.tables = te.EmbeddingCollection(
            [te.Table("t", 9, 4)], [te.Feature("one", "t"), te.Feature("many", "t")]
        )
        self.head = nn.Linear(2 + 4 + 4, 1)

    def forward(self, numbers, ids, values, offsets):
        vectors = self.tables({"one": ids, "many": te.Bags(values, offsets)})
        return self.head(torch.cat([numbers, vectors.concat()], 1))


@pytest.mark.parametrize("sizes", ["dynamic", "automatic", "named"])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_saved_program_serves_a_single_example_of_ragged_and_other_inputs(sizes, quantize, tmp_path):
    def batch(lists):
        bags = te.Bags.from_lists(lists)
        return torch.rand(len(lists), 2), torch.arange(len(lists)), bags.values, bags.offsets

    size = Dim("size", min=1)
    dims = {
        "dynamic": [Dim.DYNAMIC] * 4,
        "automatic": [Dim.AUTO] * 4,
        "named": [size, size, Dim("ids"), size + 1],
    }
    served = te.export(Mixed(), quantize=quantize)
    example = batch([[1, 2], [], [3, 4, 5, 6, 7]])
    program = torch.export.export(served, example, dynamic_shapes=[{0: dim} for dim in dims[sizes]])
    te.serving.save(program, tmp_path / "mixed.pt2")
    loaded = torch.export.load(tmp_path / "mixed.pt2").module()
    for given in batch([[3, 4]]), batch([[]]), batch([[1], [], [2, 8], [0]]):
        assert_close(loaded(*given), served(*given))
    with pytest.raises((AssertionError, RuntimeError), match=r"size|shape"):
        loaded(*batch([[1]])[:2], *batch([[1], [2]])[2:])


@pytest.mark.parametrize("padding_idx", [None, 4])
def test_a_quantized_maximum_leaves_its_sizes_open(padding_idx):
    model, example = te.EmbeddingBag(9, 16, mode="max", padding_idx=padding_idx), random_bags(9, 6)
    served, sizes = te.export(model, quantize="int8"), [{0: Dim.DYNAMIC}] * 2
    program = program_of(served, example.values, example.offsets[:-1], dynamic_shapes=sizes).module()
    for ids in [3, 4, 5], [4], []:
        given = torch.tensor(ids, dtype=torch.int64), torch.tensor([0])
        assert_close(program(*given), model(*given), atol=0.02)


def test_a_collection_alone_serves_a_single_ragged_example():
    model, example = te.EmbeddingCollection([te.Table("t", 9, 4)]), random_bags(9, 6)
    sizes = [{"t": ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC})}]
    program = program_of(te.export(model), {"t": (example.values, example.offsets)}, dynamic_shapes=sizes)
    found = program.module()({"t": (torch.tensor([7, 1]), torch.tensor([0, 2]))})["t"]
    assert_close(found, model.tables["t"].weight[[7, 1]].mean(0, keepdim=True))


def test_fx_traces_a_model_around_a_collection():
    served, bags = te.export(Ragged("collection"), quantize="int8"), random_bags(9, 6)
    assert_close(
        torch.fx.symbolic_trace(served)(bags.values, bags.offsets), served(bags.values, bags.offsets)
    )


def test_hooks_are_kept():
    model = te.EmbeddingBag(9, 4, mode="sum")
    model.register_forward_pre_hook(lambda _, args: (args[0] % 9,))
    model.register_forward_hook(lambda _, args, vectors: vectors + 1)
    assert_close(program_of(te.export(model), IDS + 90).module()(IDS + 90), model.weight[IDS].sum(1) + 1)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_tables_are_in_the_state_dict_and_follow_a_conversion(quantize):
    first, second = (te.EmbeddingCollection([te.Table("t", 9, 16)]) for _ in range(2))
    served, other, batch = (
        te.export(first, quantize=quantize),
        te.export(second, quantize=quantize),
        {"t": IDS},
    )
    served.load_state_dict(other.state_dict())
    assert_same_bits(served(batch)["t"], other(batch)["t"])
    assert_same_bits(served.bfloat16()(batch)["t"], other(batch)["t"].bfloat16())
    with pytest.raises(RuntimeError, match=r"tables\.t\.stored must be"):
        served.load_state_dict(te.export(second, quantize="int4").state_dict())
    assert {tensor.device.type for tensor in served.to("meta").state_dict().values()} == {"meta"}


def test_vmap_takes_an_exported_keyed_table():
    model = te.EmbeddingCollection([te.KeyedTable("t", 9, 4)])
    expected, served = model({"t": IDS * 10**12})["t"], te.export(model)
    assert_close(torch.vmap(lambda ids: served({"t": ids[None]})["t"][0])(IDS * 10**12), expected)


BIG = 4 * 20_000 * 16  # bytes


def test_a_program_holds_only_the_tables_that_it_reads():
    tables = [te.Table("user", 9, 16), te.KeyedTable("item", 20_000, 16), te.Table("spare", 20_000, 16)]
    model = te.EmbeddingCollection(tables, [te.Feature(name, name) for name in ("user", "item")])
    model({"item": torch.arange(20_000)})
    served = te.export(model)
    assert list(served.tables) == ["user", "item"]
    with pytest.raises(KeyError, match="'spare' was left out"):
        served.tables["spare"]
    torch.export.save(program_of(served, {"user": IDS}), file := io.BytesIO())
    assert len(file.getvalue()) < BIG / 20
    assert_close(torch.export.load(file).module()({"user": IDS})["user"], model({"user": IDS})["user"])


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.item, self.user, self.twin = (
            te.EmbeddingBag(20_000, 16),
            te.EmbeddingBag(9, 16),
            te.Embedding(9, 16),
        )
        self.twin.weight = self.user.weight

    def forward(self, ids):
        return self.user(ids)


def test_saving_leaves_out_the_stock_bags_that_are_not_read(tmp_path):
    served = te.export(model := Towers())
    assert served.twin.weight is served.user.weight
    te.serving.save(program_of(served, IDS), path := tmp_path / "user.pt2", extra_files={"note": "towers"})
    assert path.stat().st_size < BIG / 20
    assert_close(torch.export.load(path, extra_files=(files := {"note": ""})).module()(IDS), model(IDS))
    assert files == {"note": "towers"}
    assert served.item.weight.shape == (20_000, 16)


@pytest.mark.parametrize("room", [0, 3000, BIG // 2, BIG + 1000])
def test_a_full_disk_is_an_error_that_leaves_the_earlier_file(tmp_path, room):
    program = program_of(te.export(te.Embedding(20_000, 16)), IDS)
    (path := tmp_path / "model.pt2").write_text("earlier")
    with room_for(room), pytest.raises(OSError, match=r"model\.pt2"):
        te.serving.save(program, path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "earlier")


def test_a_program_is_saved_to_a_url(tmp_path):
    folder, model = as_path(f"memory://{tmp_path.name}"), te.Embedding(9, 4)
    te.serving.save(program_of(te.export(model), IDS), f"{folder}/model.pt2")
    assert names_in(folder) == ["model.pt2"]
    assert_close(torch.export.load(io.BytesIO((folder / "model.pt2").read_bytes())).module()(IDS), model(IDS))


class Around(nn.Module):
    def __init__(self, inner, finish=None):
        super().__init__()
        self.inner, self.finish = inner, finish

    def forward(self, batch):
        return self.finish(self.inner(batch)) if self.finish else self.inner(batch)


def collection():
    return te.EmbeddingCollection([te.Table("t", 9, 16)])


def masked(out):
    return out.concat() * out.mask("t")[:, None]


@pytest.mark.parametrize("wrap", [lambda model: model, Around], ids=["alone", "returned"])
def test_the_output_of_a_collection_keeps_its_methods_outside_the_export(wrap):
    model, batch = wrap(collection()), {"t": IDS}
    served, expected = te.export(model), masked(model(batch))
    assert_close(masked(served(batch)), expected)
    assert_close(program_of(Around(served, masked), batch).module()(batch), expected)
    assert_close(torch.vmap(served)({"t": IDS[None]})["t"][0], expected)
    torch.save(served(batch), file := io.BytesIO())
    assert_close(torch.load(io.BytesIO(file.getvalue()))["t"], expected)
    torch.export.save(program_of(served, batch), file := io.BytesIO())
    found = torch.export.load(file).module()(batch)
    assert type(found) is OrderedDict
    assert_close(found["t"], expected)

    model.register_forward_hook(lambda _module, _args, out: masked(out))
    assert_close(te.export(model)(batch), expected)
    assert_close(program_of(te.export(model), batch).module()(batch), expected)


def test_a_strict_export_takes_the_output_of_a_collection():
    model, batch = collection(), {"t": IDS}
    found = program_of(te.export(model), batch, strict=True).module()(batch)
    assert type(found) is dict
    assert_close(found["t"], model(batch)["t"])
    tower = Around(te.export(Around(model)), masked)
    assert_close(program_of(tower, batch, strict=True).module()(batch), found["t"])


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_first_parameter_has_the_device_and_type_of_the_vectors(quantize, dtype):
    served = te.export(collection().to(dtype), quantize=quantize)
    first = next(served.parameters())
    assert (first.device.type, first.dtype, served({"t": IDS})["t"].dtype) == ("cpu", dtype, dtype)
    assert next(served.to("meta").parameters()).is_meta


@pytest.mark.parametrize("quantize", [None, "int8", "float16"])
@pytest.mark.parametrize("ids", [(IDS,), (IDS[0],), (IDS[0], torch.tensor([0, 1, 3]))], ids=len)
def test_a_program_refuses_ids_with_one_more_axis(quantize, ids):
    served, wrong = te.export(collection(), quantize=quantize), (torch.stack([ids[0]] * 2, -1), *ids[1:])
    for sizes in None, [{"t": tuple([Dim.DYNAMIC] * part.dim() for part in ids)}]:
        program = program_of(served, {"t": ids}, dynamic_shapes=sizes).module()
        assert_close(program({"t": ids})["t"], served({"t": ids})["t"])
        with pytest.raises(RuntimeError, match="is invalid for input of size"):
            program({"t": wrong})
