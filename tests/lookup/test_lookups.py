import pickle
import random

import numpy as np
import pytest
import torch
from support import Twins, assert_close, assert_same_bits, dense_lookup, host, random_bags
from torch.utils.data import DataLoader

import torchtpuemb as te


def identity_collection(*features, rows=10, device=None, combiner="sum"):
    """Row `i` is `[i]`."""
    embeddings = te.EmbeddingCollection([te.Table("t", rows, 1, combiner)], features, device=device)
    embeddings.load_state_dict({"tables.t.weight": torch.arange(rows)[:, None].float()})
    return embeddings


@pytest.mark.parametrize(("seed", "dtype"), list(enumerate([torch.float32, torch.float64] * 6)), ids=str)
def test_random_collections_agree_with_dense_pytorch(device, seed, dtype):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    widths = choose.sample([1, 3, 16, 17, 100, 160], 2)
    tables = [
        te.Table(
            f"t{k}",
            choose.choice([1, 7, 300]),
            choose.choice(widths),
            choose.choice(["sum", "mean", "sqrtn"]),
        )
        for k in range(choose.randint(1, 4))
    ]
    readers = {f"f{k}": choose.choice(tables) for k in range(choose.randint(1, 5))}
    ours = te.EmbeddingCollection(
        tables, [te.Feature(name, t.name) for name, t in readers.items()], device=device, dtype=dtype
    )
    plain = {name: host(table.weight).requires_grad_() for name, table in ours.tables.items()}

    batch, expected, learned = {}, {}, []
    for name, table in readers.items():
        bags = random_bags(
            table.rows, choose.choice([5, 5, 300]), choose.choice([0, 1, 9]), choose.random() < 0.6
        )
        if choose.random() < 0.3:
            size = choose.randint(1, 3)
            bags = te.Bags(torch.randint(table.rows, (5 * size,)), torch.arange(6) * size)
            batch[name] = bags.values.view(5, size).int()
        elif bags.weights is not None and choose.random() < 0.5:
            weights = bags.weights.clone().to(choose.choice(["cpu", device])).requires_grad_()
            learned.append((weights, bags.weights.requires_grad_()))
            batch[name] = te.Bags(bags.values, bags.offsets, weights)
        else:
            batch[name] = bags
        expected[name] = dense_lookup(plain[table.name], bags, table.combiner)
    out = ours(batch)
    for results in (out, expected):
        sum(vectors.sin().sum() for vectors in results.values()).backward()

    for name in readers:
        assert out[name].dtype == dtype
        assert_close(out[name], expected[name])
    for name, weight in plain.items():
        if weight.grad is None:
            assert ours.tables[name].weight.grad is None
        else:
            assert_close(ours.tables[name].weight.grad, weight.grad, atol=1e-4)
    for weights, plain_weights in learned:
        assert_close(weights.grad, plain_weights.grad)


def test_learned_weights_skip_padding_and_survive_a_zero_divisor(device):
    embeddings = identity_collection(te.Feature("f", "t", padding_id=-1), device=device, combiner="mean")
    weights = torch.tensor([[1.0, 5.0, 3.0], [2.0, -2.0, 9.0]], requires_grad=True)
    out = embeddings({"f": te.Bags(torch.tensor([[2, -1, 6], [4, 5, -1]]), weights=weights)})["f"]
    out.sum().backward()
    assert out.tolist() == [[5.0], [0.0]]
    assert_close(weights.grad, torch.tensor([[-0.75, 0, 0.25], [0, 0, 0]]))


@pytest.mark.parametrize(("keep", "expected"), [("first", [1, 2]), ("last", [2, 3])])
def test_a_long_sequence_keeps_the_chosen_end(device, keep, expected):
    embeddings = identity_collection(
        te.Feature("f", "t", max_sequence_length=2, keep=keep, padding_id=-1), device=device
    )
    out = embeddings({"f": te.Bags.from_lists([[1, -1, 2, 3], [], [-1, 7]])})
    assert out["f"][..., 0].tolist() == [expected, [0, 0], [7, 0]]
    assert out.mask("f").tolist() == [[True, True], [False, False], [True, False]]


def test_ids_of_any_shape_can_stay_uncombined(device):
    ids = torch.randint(-1, 10, (2, 3, 4))
    out = identity_collection(te.Feature("f", "t", combine=False, padding_id=-1), device=device)({"f": ids})
    assert_same_bits(out["f"], ids.clamp(min=0).float()[..., None])
    assert_same_bits(out.mask("f"), ids >= 0)


@pytest.mark.parametrize(
    "ids",
    [
        torch.empty(0, dtype=torch.int64),
        torch.empty(0, 3, dtype=torch.int64),
        torch.empty(2, 0, dtype=torch.int64),
        te.Bags.from_lists([]),
    ],
    ids=["no examples", "no bags of 3", "bags of 0", "no ragged bags"],
)
def test_a_batch_without_ids_trains_nothing(device, ids):
    embeddings = identity_collection(te.Feature("f", "t"), device=device, combiner="mean")
    out = embeddings({"f": ids})["f"]
    out.sum().backward()
    te.optim.Ftrl(embeddings.parameters()).step()
    assert_same_bits(out, torch.zeros(len(ids), 1))
    assert embeddings.tables["t"].weight[:, 0].tolist() == list(range(10))


class JaggedTensor:
    """The part of TorchRec's class that we use."""

    def __init__(self, values, offsets):
        self.values, self.offsets, self.weights_or_none = lambda: values, lambda: offsets, lambda: None


class KeyedJaggedTensor:
    def offset_per_key(self):
        return [0, 4]

    def to_dict(self):
        return {"f": JaggedTensor(torch.tensor([1, 2, 3, 4]), torch.tensor([0, 2, 4], dtype=torch.int32))}


FORMS = {
    "int32": lambda: {"f": torch.tensor([[1, 2], [3, 4]], dtype=torch.int32)},
    "uint8": lambda: {"f": torch.tensor([[1, 2], [3, 4]], dtype=torch.uint8)},
    "transposed": lambda: {"f": torch.tensor([[1, 3], [2, 4]]).T},
    "strided bags": lambda: {
        "f": te.Bags(torch.arange(1, 5).repeat_interleave(2)[::2], torch.arange(5)[::2], torch.ones(8)[::2])
    },
    "reversed array": lambda: {"f": np.array([[3, 4], [1, 2]])[::-1]},
    "lists": lambda: {"f": [[1, 2], [3, 4]]},
    "nested": lambda: {"f": torch.nested.nested_tensor([[1, 2], [3, 4]], layout=torch.jagged)},
    "torchrec": KeyedJaggedTensor,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_input_gives_the_same_result(form):
    embeddings = identity_collection(te.Feature("f", "t"))
    assert embeddings(form())["f"].tolist() == [[3], [7]]
    assert embeddings(embeddings.preparer()(form()))["f"].tolist() == [[3], [7]]


def test_ids_may_arrive_on_the_device_and_bags_stay_on_the_host(device):
    embeddings = identity_collection(te.Feature("f", "t"), te.Feature("g", "t"), device=device)
    bags = te.Bags.from_lists([[1], [2, 3]], weights=[[2.0], [1.0, 0.5]])
    batch = {name: given.to(device) for name, given in {"f": torch.tensor([4, 5]), "g": bags}.items()}
    assert batch["g"].values.is_cpu
    assert embeddings(batch).concat().tolist() == [[4, 2], [5, 3.5]]


def bags(values, offsets, weights=None):
    return te.Bags(torch.tensor(values), torch.tensor(offsets), weights)


BAD_BATCHES = [
    ({"b": torch.tensor([0, 11])}, IndexError, r"feature 'b': id 11 is outside table 'b' \(rows 0..10\)"),
    ({"b": torch.tensor([-1])}, IndexError, "feature 'b': id -1 is outside"),
    ({"c": torch.tensor([2**32 + 2])}, IndexError, "feature 'c': id 4294967298 is outside"),
    ({"c": torch.tensor([-(2**63)])}, IndexError, "id -9223372036854775808 is outside"),
    (
        {"b": torch.tensor([1.5])},
        TypeError,
        "feature 'b': ids must be integers, not torch.float32 such as 1.5",
    ),
    ({"b": torch.tensor([True])}, TypeError, "feature 'b': ids must be integers"),
    ({"b": ["x"]}, TypeError, "feature 'b': cannot read ids .*hash_ids"),
    ({"b": [[1], [2, 3]]}, TypeError, "feature 'b': .*from_lists"),
    ({"b": torch.tensor(3)}, ValueError, "feature 'b': the ids have no batch axis"),
    ({"b": bags([1, 2, 3], [0, 2, 1, 3])}, ValueError, r"feature 'b': .* offsets\[2\] falls to 1"),
    ({"b": bags([1, 2, 3], [0, 2**40, 3])}, ValueError, r"feature 'b': .* offsets\[2\] falls to 3"),
    ({"b": bags([1, 2, 3], [1, 3])}, ValueError, "feature 'b': offsets must start at 0, not 1"),
    ({"b": bags([1, 2, 3], [-1, 3])}, ValueError, "feature 'b': offsets must start at 0, not -1"),
    (
        {"b": bags([1, 2, 3], [0, 2])},
        ValueError,
        "feature 'b': offsets must end at the number of ids, 3, not 2",
    ),
    ({"b": bags([1, 2, 3], [0, 4])}, ValueError, "feature 'b': offsets must end .* not 4"),
    ({"b": bags([1], [0.0, 1.0])}, TypeError, "feature 'b': offsets must be integers"),
    ({"b": bags([1], [])}, ValueError, r"feature 'b': .*offsets of shape \[B \+ 1\]"),
    ({"b": bags([1, 2], [0, 2], torch.ones(3))}, ValueError, r"feature 'b': weights of shape \[3\]"),
    ({"d": torch.tensor([0])}, KeyError, "unknown feature 'd'; the features are 'a', 'b', 'c'"),
]


@pytest.mark.parametrize(("batch", "kind", "message"), BAD_BATCHES)
def test_bad_input_is_named_and_leaves_everything_as_it_was(device, batch, kind, message):
    twins = Twins(device)
    optimizer = te.optim.Ftrl(twins.weights)
    states = [state for weight in twins.weights for state in (weight, *optimizer.slots(weight).values())]
    before = [host(state) for state in states]
    with pytest.raises(kind, match=message):
        twins.ours({"a": torch.tensor([1]), **batch})
    optimizer.step()
    for state, old in zip(states, before, strict=True):
        assert_same_bits(state, old)


def test_a_sequence_that_is_too_long_is_an_error_by_default():
    with pytest.raises(ValueError, match="feature 'f': sequence 1 has 3 ids, but max_sequence_length is 2"):
        identity_collection(te.Feature("f", "t", max_sequence_length=2))(
            {"f": te.Bags.from_lists([[], [1, 2, 3]])}
        )


def test_random_damage_is_refused_exactly_when_the_bags_are_wrong():
    choose = random.Random(0)
    embeddings = identity_collection(
        te.Feature("f", "t"), te.Feature("s", "t", max_sequence_length=2, keep="last", padding_id=3)
    )
    for _ in range(500):
        given = random_bags(10, 4)
        damaged = choose.choice([given.values, given.offsets])
        if len(damaged):
            damaged[choose.randrange(len(damaged))] = choose.choice(
                [-(2**63), -1, 0, 1, 5, 10, 2**31, 2**63 - 1]
            )
        values, offsets = given.values.tolist(), given.offsets.tolist()
        if (
            offsets == sorted(offsets)
            and (offsets[0], offsets[-1]) == (0, len(values))
            and set(values) <= set(range(10))
        ):
            out = embeddings({"f": given, "s": given})
            assert_same_bits(out["f"], dense_lookup(torch.arange(10.0)[:, None], given, "sum"))
        else:
            with pytest.raises((IndexError, ValueError)):
                embeddings({choose.choice("fs"): given})


def test_concat_keeps_the_declared_order_across_widths_and_skips_sequences(device):
    tables = [te.Table("narrow", 9, 2), te.Table("wide", 9, 3)]
    names = {"a": "narrow", "b": "wide", "c": "narrow", "d": "narrow"}
    features = [
        te.Feature("s", "wide", max_sequence_length=2),
        *(te.Feature(*pair) for pair in names.items()),
    ]
    embeddings = te.EmbeddingCollection(tables, features, device=device)
    batch = {name: torch.randint(9, (4,)) for name in "dcsba"}
    out = embeddings(batch)
    assert list(out) == ["s", "a", "b", "c", "d"]
    assert_same_bits(
        out.concat(), torch.cat([host(embeddings.tables[t].weight)[batch[f]] for f, t in names.items()], 1)
    )
    with pytest.raises(KeyError, match=r"\['b', 'c', 'd'\] were not looked up"):
        embeddings({"a": batch["a"]}).concat()
    with pytest.raises(ValueError, match="one batch size"):
        embeddings({**batch, "c": batch["c"][:2]}).concat()


def test_concat_of_one_width_is_no_copy():
    out = identity_collection(te.Feature("f", "t"), te.Feature("g", "t"))({"f": [1, 2], "g": [3, 4]})
    assert out.concat().data_ptr() == out["f"].data_ptr()


def test_a_prepared_batch_trains_as_a_raw_one(device):
    twins = Twins(device)
    prepare, batch = pickle.loads(pickle.dumps(twins.ours.preparer())), twins.batch()
    prepared = pickle.loads(pickle.dumps(prepare(batch))).to(device)
    assert twins.ours.preparer().plans(prepared, learn_weights=True) is prepared.plans
    (twins.ours(prepared).concat() - 1).square().sum().backward()
    twins.losses(batch)[1].backward()
    twins.assert_same_gradients()
    with pytest.raises(IndexError, match="id 23"):
        prepare({"a": torch.tensor([23])})


def test_a_batch_prepared_for_another_layout_is_planned_again(device):
    prepared = identity_collection(te.Feature("f", "t"), rows=20).preparer()({"f": torch.tensor([15])})
    assert identity_collection(te.Feature("f", "t"), rows=16, device=device)(prepared)["f"].item() == 15
    with pytest.raises(IndexError, match="id 15"):
        identity_collection(te.Feature("f", "t"), device=device)(prepared)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_can_prepare_and_look_up_after_the_parent_has_used_threads():
    embeddings = identity_collection(te.Feature("f", "t")).requires_grad_(False)
    batches = [{"f": torch.randint(10, (100_000, 2))} for _ in range(2)]
    expected = [embeddings(batch)["f"] for batch in batches]
    prepare = embeddings.preparer()
    loader = DataLoader(
        batches,
        batch_size=None,
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
        collate_fn=lambda batch: (prepare(batch), embeddings(batch)["f"]),
    )
    for (prepared, from_worker), wanted in zip(loader, expected, strict=True):
        assert_same_bits(embeddings(prepared)["f"], wanted), assert_same_bits(from_worker, wanted)
