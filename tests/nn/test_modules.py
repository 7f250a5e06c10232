import copy
import io
import pickle

import pytest
import torch
from support import Twins, assert_close, assert_same_bits, host
from torch import nn

import torchtpuemb as te

IDS = torch.tensor([1, 2, 4, 5, 4, 3, 2, 9, 2])
OFFSETS = torch.tensor([0, 4, 4, 8])


def compare(theirs, ours, device, *inputs):
    ours.load_state_dict(theirs.state_dict())
    outputs = [module(*inputs) for module in (ours, theirs)]
    for out in outputs:
        out.sin().sum().backward()
    assert outputs[0].device == device
    assert_close(*outputs)
    assert_close(ours.weight.grad, theirs.weight.grad)
    assert_close(ours.weight, theirs.weight)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("arguments", "inputs"),
    [
        ({}, (IDS, OFFSETS)),
        ({}, (IDS.view(3, 3),)),
        ({"include_last_offset": True}, (IDS.int(), torch.tensor([0, 4, 9, 9], dtype=torch.int32))),
        ({"padding_idx": -8}, (IDS, OFFSETS)),
        ({"max_norm": 1.2}, (IDS, OFFSETS)),
        ({"max_norm": 1.2, "norm_type": 3.0}, (IDS.view(3, 3),)),
        ({"max_norm": 0.8, "norm_type": float("inf")}, (IDS.view(3, 3),)),
    ],
)
def test_a_bag_does_what_torchs_does(device, mode, arguments, inputs):
    ours = te.EmbeddingBag(10, 3, mode=mode, **arguments, device=device)
    compare(nn.EmbeddingBag(10, 3, mode=mode, **arguments), ours, device, *inputs)


def test_max_gives_a_tie_to_the_first_row(device):
    theirs = nn.EmbeddingBag.from_pretrained(torch.ones(10, 2), freeze=False, mode="max")
    compare(theirs, te.EmbeddingBag(10, 2, mode="max", device=device), device, IDS, OFFSETS)


def test_max_gives_the_gradient_to_the_first_nan_and_to_a_bag_of_minus_infinity():
    rows = torch.tensor([[1, -torch.inf], [torch.nan, -torch.inf], [torch.nan, -torch.inf], [5, 2]])
    bag = te.EmbeddingBag.from_pretrained(rows, freeze=False, mode="max")
    (out := bag(te.Bags.from_lists([[0, 1, 2], [], [2, 3]]))).sum().backward()
    wanted = torch.tensor([[torch.nan, -torch.inf], [0, 0], [torch.nan, 2]])
    torch.testing.assert_close(out, wanted, equal_nan=True)
    assert bag.weight.grad.to_dense().tolist() == [[0, 1], [1, 0], [1, 0], [0, 1]]


@pytest.mark.parametrize("inputs", [(IDS, OFFSETS), (IDS.view(3, 3), None)])
def test_per_sample_weights_and_their_gradient(device, inputs):
    theirs = nn.EmbeddingBag(10, 3, mode="sum")
    ours = te.convert(copy.deepcopy(theirs), device=device)
    weights = [torch.linspace(-1, 2, 9).view(inputs[0].shape).requires_grad_() for _ in range(2)]
    for module, own in zip((ours, theirs), weights, strict=True):
        module(*inputs, per_sample_weights=own).sin().sum().backward()
    assert_close(weights[0].grad, weights[1].grad)
    assert_close(ours.weight.grad, theirs.weight.grad)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"padding_idx": 2},
        {"max_norm": 1.0},
        {"max_norm": 1.0, "padding_idx": 0},
        {"scale_grad_by_freq": True},
        {"sparse": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("ids", [IDS.view(3, 1, 3), IDS[1]], ids=["3 axes", "no axis"])
def test_an_embedding_does_what_torchs_does(device, arguments, ids):
    theirs = nn.Embedding.from_pretrained(torch.randn(10, 3) + 1, freeze=False, **arguments)
    ours = te.Embedding(10, 3, **arguments, device=device)
    compare(theirs, ours, device, ids)
    assert ours.weight.grad.is_sparse == (ours.sparse and device.type != "xla")


def test_scale_grad_by_freq_divides_by_the_count_in_the_batch(device):
    bag = te.EmbeddingBag(10, 1, mode="sum", scale_grad_by_freq=True, device=device)
    bag(IDS, OFFSETS).sum().backward()
    assert_close(bag.weight.grad[:, 0], torch.bincount(IDS).clamp(max=1).float())


def test_nested_ids_give_nested_vectors():
    table = te.Embedding(10, 3)
    out = table(torch.nested.nested_tensor([[1, 2, 3], [7]], layout=torch.jagged))
    assert_same_bits(out.unbind()[1], table.weight[7:8])


@pytest.mark.parametrize("kind", [te.Embedding, te.EmbeddingBag])
def test_starting_values_are_standard_normal_and_follow_the_seed(device, kind):
    tables = []
    for place in ("cpu", device):
        torch.manual_seed(5)
        tables.append(host(kind(2000, 20, padding_idx=3, device=place).weight))
    assert_same_bits(*tables)
    assert not tables[0][3].any()
    assert (tables[0].mean().item(), tables[0].std().item()) == pytest.approx((0, 1), abs=0.02)


def test_from_pretrained_is_frozen_and_shares_the_tensor():
    values = torch.randn(10, 3)
    bag = te.EmbeddingBag.from_pretrained(values, mode="sum")
    assert bag.weight.data_ptr() == values.data_ptr()
    assert not bag(IDS.view(3, 3)).requires_grad


def test_a_table_that_is_not_contiguous_trains():
    values = torch.randn(3, 10).T
    expected = values - torch.bincount(IDS)[:, None]
    table = te.Embedding.from_pretrained(values, freeze=False)
    table(IDS).sum().backward()
    te.optim.SGD(table.parameters(), 1.0).step()
    assert_close(values, expected)


def test_a_table_can_be_enlarged_by_assigning_its_data():
    table = te.Embedding(4, 2)
    table(torch.tensor([3]))
    table.weight.data = torch.ones(9, 5)
    assert table(torch.tensor([8])).tolist() == [[1] * 5]


def test_an_output_can_be_changed_in_place(device):
    bag = te.EmbeddingBag.from_pretrained(torch.tensor([[-1.0, 2.0]]), freeze=False, device=device)
    bag(torch.tensor([[0]])).relu_().sum().backward()
    assert bag.weight.grad.tolist() == [[0, 1]]


def test_convert_keeps_weights_ties_hooks_and_subclasses(device):
    class Scaled(nn.Embedding):
        pass

    model = nn.ModuleDict({"words": nn.Embedding(10, 3), "head": nn.Linear(3, 10), "other": Scaled(2, 2)})
    model.head.weight = model.words.weight
    model.words.register_forward_hook(lambda module, inputs, out: 2 * out)
    expected = model.words(IDS)
    assert te.convert(model, device=device) is model
    assert (type(model.words), type(model.other)) == (te.Embedding, Scaled)
    assert model.head.weight is model.words.weight
    assert_same_bits(model.words(IDS), expected)
    with pytest.raises(IndexError, match="outside table 'words'"):
        model.words(torch.tensor([10]))


def test_subclasses_can_override_forward_and_reset_parameters(device):
    class Doubled(te.EmbeddingCollection):
        def reset_parameters(self):
            nn.init.constant_(self.tables["a"].weight, 3.0)
            nn.init.uniform_(self.tables["b"].weight, 5.0, 5.0)

        def forward(self, batch):
            return 2 * super().forward(batch).concat()

    embeddings = Doubled([te.Table("a", 2, 1), te.Table("b", 3, 1)], device=device)
    assert embeddings({"a": [1], "b": [2]}).tolist() == [[6, 10]]


def swap_and_swap_back(weight):
    backup = weight.data
    weight.data = torch.zeros_like(backup)
    weight.data = backup + 1


WRITES = {
    "swapping data": swap_and_swap_back,
    "foreach": lambda weight: torch._foreach_mul_([weight], 2.0),
    "eye_": nn.init.eye_,
    "setitem": lambda weight: weight.__setitem__(3, 7.0),
    "through a slice": lambda weight: weight[2:5].mul_(2),
    "through data": lambda weight: weight.data[1].zero_(),
    "assigning data": lambda weight: setattr(weight, "data", torch.ones_like(weight)),
    "index_add_": lambda weight: weight.index_add_(0, IDS[:2].to(weight.device), weight.new_ones(2, 4)),
    "out": lambda weight: torch.mul(weight.clone(), 3, out=weight),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writing_to_a_weight_changes_that_table_alone(device, write):
    twins = Twins(device)
    with torch.no_grad():
        write(twins.weights[1]), write(twins.plain[1])
    twins.assert_same_weights()
    assert_close(*twins.losses(twins.batch()))


def test_each_table_is_one_parameter_of_its_own_shape(device):
    twins = Twins(device)
    described = [
        (name, isinstance(p, nn.Parameter), tuple(p.shape), p.device)
        for name, p in twins.ours.named_parameters()
    ]
    assert described == [
        (f"tables.{name}.weight", True, shape, device)
        for name, shape in zip("abc", [(23, 4), (11, 4), (17, 3)], strict=True)
    ]
    with pytest.raises(RuntimeError, match=r"in.place"):
        twins.weights[0].add_(1)


def through_a_file(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    twin = te.EmbeddingCollection([table.config for table in module.tables.values()], device="meta")
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    twin.load_state_dict(
        {name: value.to(module.tables["a"].weight.device) for name, value in state.items()}, assign=True
    )
    return twin


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "state_dict": through_a_file,
    "there and back": lambda module: (
        copy.deepcopy(module).cpu().double().float().to(module.tables["a"].weight.device)
    ),
}


@pytest.mark.parametrize("make_copy", COPIES.values(), ids=COPIES)
def test_a_copy_trains_on_its_own(device, make_copy):
    twins = Twins(device)
    twins.losses(twins.batch())
    original, starts = twins.weights, [host(weight) for weight in twins.weights]
    twins.ours = make_copy(twins.ours)
    twins.weights = list(twins.ours.parameters())
    assert [(type(w), w.device) for w in twins.weights] == [(type(w), w.device) for w in original]
    twins.backward()
    te.optim.for_model(twins.ours, tables=te.optim.Adagrad).step(), torch.optim.Adagrad(twins.plain).step()
    twins.assert_same_weights()
    for weight, start in zip(original, starts, strict=True):
        assert_same_bits(weight, start)


def test_a_module_built_on_meta_starts_as_one_built_directly(device):
    tables = [te.Table("a", 23, 4), te.Table("b", 11, 4)]
    with torch.device("meta"):
        late = te.EmbeddingCollection(tables)
    torch.manual_seed(1)
    late.to_empty(device=device).reset_parameters()
    torch.manual_seed(1)
    for actual, expected in zip(late.parameters(), te.EmbeddingCollection(tables).parameters(), strict=True):
        assert_same_bits(actual, expected)


def test_a_lookup_on_meta_gives_the_shape():
    out = te.EmbeddingBag(10**9, 8, device="meta")(IDS, OFFSETS)
    assert (out.shape, out.is_meta) == ((4, 8), True)


def test_a_half_precision_model_keeps_float32_tables(device):
    bag = te.EmbeddingBag(10, 3, device=device)
    before, expected = host(bag.weight), bag(IDS, OFFSETS)
    model = nn.Sequential(bag).bfloat16()
    assert_same_bits(bag.weight, before)
    assert_same_bits(bag(IDS, OFFSETS), expected.bfloat16())
    bag(IDS, OFFSETS).sum().backward()
    assert bag.weight.grad.dtype == torch.float32
    assert_same_bits(model.float()[0](IDS, OFFSETS), expected)


def test_share_memory_reaches_the_tables():
    assert te.EmbeddingBag(10, 3).share_memory().weight.is_shared()


def test_any_name_can_name_a_table():
    names = ["a.b/c", "type", "a%2Eb/c", "keys", "weight"]
    embeddings = te.EmbeddingCollection([te.Table(name, 2, 2) for name in names])
    assert list(embeddings.tables) == names
    assert [embeddings.get_parameter(key) for key in embeddings.state_dict()] == [
        embeddings.tables[n].weight for n in names
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: te.Table("t", 0, 4), "table 't': rows must be a whole number from 1"),
        (lambda: te.Table("t", 1e6, 4), "not 1000000.0"),
        (lambda: te.Table("t", 4, 4, "max"), "combiner must be one of 'sum', 'mean', 'sqrtn'"),
        (lambda: te.Table("t", 4, 4, initializer=te.init.Zeros), "must be like te.init"),
        (lambda: te.Feature("f", "t", keep="first"), "needs a max_sequence_length"),
        (lambda: te.EmbeddingCollection([te.Table("t", 4, 4)] * 2), "2 tables are named 't'"),
        (
            lambda: te.EmbeddingCollection([te.Table("t", 4, 4)], [te.Feature("f", "u")]),
            "feature 'f': there is no table 'u'",
        ),
        (lambda: te.EmbeddingBag(4, 4, padding_idx=4), "padding_idx 4 is outside"),
        (lambda: te.EmbeddingBag(4, 4, dtype=torch.int64), "floating-point"),
        (lambda: te.EmbeddingBag(4, 4, shard_over=2), "Mesh, a ProcessGroup or None"),
        (lambda: te.EmbeddingBag(10, 4)(IDS), "need offsets"),
        (lambda: te.EmbeddingBag(10, 4)(IDS, OFFSETS[None]), r"offsets must be \[B\], not \[1, "),
        (lambda: te.EmbeddingBag(10, 4)(torch.nested.nested_tensor([IDS])), "layout=torch.jagged"),
        (lambda: te.EmbeddingBag(10, 4, mode="max")(IDS, OFFSETS, torch.ones(9)), "takes no weights"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("form", [lambda bag: bag, te.export, lambda bag: te.export(bag, quantize="int8")])
def test_offsets_and_weights_are_given_once_in_training_and_in_serving(form):
    bag, bags = form(te.EmbeddingBag(10, 4)), te.Bags(IDS, torch.tensor([0, 9]), torch.ones(9))
    with pytest.raises(ValueError, match="offsets were given twice"):
        bag(bags, OFFSETS)
    with pytest.raises(ValueError, match="weights were given twice"):
        bag(bags, per_sample_weights=torch.ones(9))


def test_describe_sizes_a_terabyte_without_making_it():
    embeddings = te.EmbeddingCollection([te.Table("<items>", 10**9, 125)], device="meta")
    te.optim.Adagrad(embeddings.parameters())
    report = embeddings.describe(shards=64)
    assert (report.tables[0].bytes, report.tables[0].slots) == (10**12, ("accumulators",))
    assert [shard.bytes for shard in report.shards] == [10**12 // 64] * 64
    assert "1 TB" in str(report) and "15.6 GB" in str(report)
    assert "<td>&lt;items&gt;</td>" in report._repr_html_()


def test_describe_counts_the_latest_lookup(device):
    embeddings = Twins(device).ours
    embeddings({"a": te.Bags.from_lists([[1, 1, 2], [2]]), "b": torch.tensor([1, 5])})
    report = embeddings.describe()
    assert [(table.ids, table.distinct_ids) for table in report.tables] == [(4, 2), (2, 2), (0, 0)]
    assert report.shards[0].rows_read == 4
    assert (report.padding_waste > 0) == (device.type == "xla")


def test_tables_that_cannot_fit_are_refused_with_the_bytes_needed():
    with pytest.raises(MemoryError, match="need 400,000,000,000,000 bytes"):
        te.EmbeddingBag(10**12, 100)


def test_a_large_output_is_not_reused_while_anything_refers_to_it():
    table = te.Embedding.from_pretrained(torch.arange(4.0)[:, None].expand(4, 64).contiguous())
    holders = [lambda out: out, lambda out: out[5:], lambda out: out.numpy()[5:], lambda out: out.detach().T]
    kept = [hold(table(torch.full((8192,), row))) for row, hold in enumerate(holders)]
    addresses = {table(torch.full((8192,), 3)).data_ptr() for _ in range(3)}
    assert all((vectors == row).all() for row, vectors in enumerate(kept))
    assert len(addresses) == 1


def test_a_parametrized_weight_trains(device):
    class Doubled(nn.Module):
        def forward(self, weight):
            return 2 * weight

    theirs = nn.EmbeddingBag(10, 3)
    ours = te.convert(copy.deepcopy(theirs), device=device)
    for bag in (ours, theirs):
        nn.utils.parametrize.register_parametrization(bag, "weight", Doubled())
        bag(IDS, OFFSETS).sin().sum().backward()
    assert_close(ours.parametrizations.weight.original.grad, theirs.parametrizations.weight.original.grad)


def test_weights_can_be_loaded_in_inference_mode(device):
    twins = Twins(device)
    with torch.inference_mode():
        twins.ours.load_state_dict(
            {name: torch.ones(value.shape) for name, value in twins.ours.state_dict().items()}
        )
    assert twins.ours({"b": [3]})["b"].tolist() == [[1] * 4]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_tracing_is_refused():
    with pytest.raises(RuntimeError, match="cannot be traced"):
        torch.jit.trace(te.Embedding(10, 2), IDS)


def test_a_table_loaded_from_another_on_its_device_is_its_own(device):
    bags = [te.EmbeddingBag(10, 3, device=device) for _ in range(2)]
    bags[1].load_state_dict(bags[0].state_dict())
    start = host(bags[0].weight)
    for rate, bag in enumerate(bags, 1):
        bag(torch.tensor([[4]])).sum().backward()
        te.optim.SGD(bag.parameters(), rate).step()
    assert_close(
        torch.stack([start[4] - host(bag.weight)[4] for bag in bags]), torch.tensor([[1.0] * 3, [2] * 3])
    )
