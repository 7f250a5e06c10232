"""A keyed table against a plain one and a dict, on every back end."""

import numpy as np
import pytest
import torch
from distributed.launch import Place
from keys.programs import COMBINERS, Stream, assert_follows, train_beside_a_dict
from keys.reference import EDGE_KEYS
from support import assert_close, assert_same_bits, host

import torchtpuemb as te
from torchtpuemb.optim._generated import CLASSES


def collection(capacity=8, device="cpu", dim=2, **options):
    torch.manual_seed(0)
    return te.EmbeddingCollection([te.KeyedTable("t", capacity, dim, "sum", **options)], device=device)


def test_training_equals_a_plain_table_and_a_dict(device):
    train_beside_a_dict(Place(device=device))


@pytest.mark.parametrize("algorithm", sorted(CLASSES))
def test_every_optimizer_trains_it_as_it_does_a_plain_table(algorithm):
    train_beside_a_dict(Place(), algorithm)


@pytest.mark.parametrize("device", ["cpu", "eager"], indirect=True)
@pytest.mark.parametrize(
    "settings", [{"gradient_accumulation_status": "DISABLED"}, {"simulated_quantization": (-1, 1, 256)}]
)
def test_settings_that_act_on_lookups_do_as_for_a_plain_table(settings, device):
    train_beside_a_dict(Place(device=device), "momentum", settings)


@pytest.mark.parametrize("evict", ["lru", "lfu"])
def test_ten_thousand_keys_stream_through_a_hundred_rows_by_the_policy(evict):
    assert_follows(Place(), Stream(evict=evict, steps=250))


def test_evictions_follow_the_policy_on_every_back_end(device):
    assert_follows(Place(device=device), Stream(evict="lfu", admit_after=2, steps=24, accumulate=2))


@pytest.mark.parametrize("device", ["cpu", "eager"], indirect=True)
@pytest.mark.parametrize("algorithm", sorted(CLASSES))
def test_a_reused_row_trains_as_a_new_one_under_every_optimizer(algorithm, device):
    def train(keys):
        embeddings = collection(2, device, evict="lru")
        optimizer = CLASSES[algorithm](embeddings.parameters(), lr=0.1)
        for key in keys:
            embeddings({"t": [key]})["t"].sin().sum().backward()
            optimizer.step(), optimizer.zero_grad()
        state = te.retrieve(embeddings, optimizer, table_name="t")
        return {name: values[state["keys"] == keys[-1]] for name, values in state.items()}

    reused, new = train([1, 2, 2, 3, 3]), train([2, 2, 2, 3, 3])
    for name in new:
        assert_same_bits(reused[name], new[name])


def test_non_lazy_updates_of_a_free_row_do_not_reach_the_key_that_gets_it(device):
    embeddings = collection(device=device)
    optimizer = te.optim.Adam(embeddings.parameters(), 0.1, use_non_lazy_adam=True, initial_momenta=1.0)
    embeddings({"t": [5]})["t"].sum().backward()
    optimizer.step()
    assert_same_bits(embeddings({"t": [6]})["t"], collection()({"t": [6]})["t"])
    assert te.retrieve(embeddings, optimizer, table_name="t")["momenta"][1].tolist() == [1, 1]


def test_starting_values_depend_only_on_the_seed_the_table_and_the_key(device):
    keys = torch.tensor([*EDGE_KEYS, 3, 77])
    first, second = collection(6, device), collection(600)
    second({"t": [9, 8, *keys.tolist()[:1:-1]]})
    values = host(first({"t": keys})["t"])
    assert_same_bits(values, second({"t": keys})["t"])
    assert len(values.unique()) == values.numel()

    torch.manual_seed(0)
    plain, other = te.EmbeddingCollection([te.Table("t", 100, 2)]), te.KeyedTable("t", 8, 2)
    assert_same_bits(values[-2:], plain.tables["t"].weight[[3, 77]])
    assert not torch.isin(te.EmbeddingCollection([other])({"t": keys})["t"], values).any()


def test_a_uint64_is_the_key_with_the_same_bits():
    embeddings, unsigned = collection(), [0, 2**64 - 1, 2**63 - 1, 2**63]
    expected = embeddings({"t": EDGE_KEYS})["t"]
    array = np.array(unsigned, np.uint64)
    for given in (array, torch.from_numpy(array), unsigned, te.Bags.from_lists([[key] for key in array])):
        assert_same_bits(embeddings({"t": given})["t"], expected)
    assert embeddings.tables["t"].keys().tolist() == sorted(EDGE_KEYS)
    with pytest.raises(TypeError, match="cannot read ids"):
        embeddings({"t": [2**64]})


@pytest.mark.parametrize("combiner", COMBINERS)
@pytest.mark.parametrize("learned", [False, True])
def test_a_key_without_a_row_is_a_zero_vector_in_its_bag(combiner, learned, device):
    table = te.KeyedTable("t", 4, 2, combiner, initializer=te.init.Ones(), admit_after=3)
    embeddings = te.EmbeddingCollection([table], device=device)
    weights = torch.tensor([3.0, 4, 1, 1, 2], requires_grad=learned)
    out = embeddings({"t": te.Bags(torch.tensor([7, 8, 7, 7, 9]), torch.tensor([0, 2, 4, 5]), weights)})["t"]
    expected = {"sum": [3, 2, 0], "mean": [3 / 7, 1, 0], "sqrtn": [3 / 5, 2**0.5, 0]}[combiner]
    assert_close(out[:, 0], torch.tensor(expected))
    out.sum().backward()
    assert host(embeddings.tables["t"].weight.grad).any(1).tolist() == [True, False, False, False]


def test_a_key_without_a_row_is_zero_even_if_no_quantized_value_is():
    embeddings = collection(admit_after=2)
    _alive = te.optim.SGD(embeddings.parameters(), 0.1, simulated_quantization=(-1, 1, 2))
    assert embeddings({"t": [1, 2, 1]})["t"].abs().tolist() == [[1, 1], [0, 0], [1, 1]]


def test_padding_and_cut_keys_are_not_admitted_but_a_missing_key_is_a_real_place():
    feature = te.Feature("f", "t", max_sequence_length=3, keep="first", padding_id=-1)
    embeddings = te.EmbeddingCollection([te.KeyedTable("t", 8, 2, admit_after=2)], [feature])
    out = embeddings({"f": te.Bags.from_lists([[1, -1, 2], [1, 3, 3, 4, 4], [-1]])})
    assert embeddings.tables["t"].keys().tolist() == [1, 3]
    assert out.mask("f").tolist() == [[True, True, False], [True] * 3, [False] * 3]
    assert out["f"].any(2).tolist() == [[True, False, False], [True] * 3, [False] * 3]


@pytest.mark.parametrize("how", ["eval", "frozen"])
def test_evaluation_reads_zeros_for_unseen_keys_and_changes_nothing(how, device):
    embeddings = collection(2, device, evict="lfu", admit_after=2)
    known = embeddings({"t": [1, 1, 2, 2, 3]})["t"][0]
    before = {name: host(value) for name, value in embeddings.state_dict().items()}
    embeddings.eval() if how == "eval" else embeddings.requires_grad_(False)
    assert_same_bits(
        embeddings({"t": [3, 1, 4, 4]})["t"], torch.stack([known * 0, known, known * 0, known * 0])
    )
    assert not embeddings({"t": [5, 6, 7, 8]})["t"].any()
    for name, value in embeddings.state_dict().items():
        assert_same_bits(value, before[name])


def test_preparing_batches_admits_nothing(device):
    embeddings = collection(2, device, evict="lru")
    prepared = [embeddings.preparer()({"t": torch.tensor([key, -key])}) for key in (1, 2, 3)]
    assert not len(embeddings.tables["t"].keys())
    direct = collection(2, evict="lru")
    with torch.no_grad():
        for number in (2, 0, 1, 0):
            keys = [number + 1, -number - 1]
            assert_same_bits(embeddings(prepared[number])["t"], direct({"t": keys})["t"])


def test_describe_reports_occupancy_admissions_evictions_and_misses():
    embeddings = collection(4, evict="lru", admit_after=2)
    with torch.no_grad():
        embeddings({"t": [1, 1, 2, 2, 3, 3, 9]})
        assert embeddings.describe().keyed[0].occupancy == 0.75
        embeddings({"t": [4, 4, 5, 5, 8]})
        embeddings.eval()({"t": [1, 2, 7, 7]})
    report = embeddings.describe()
    assert report.keyed[0][:-1] == ("t", 4, 4, 2, 5, 1, 2, 3)
    assert all(word in repr(report) for word in ("occupancy", "100.0%", "admissions", "evictions", "misses"))


def test_a_collection_on_the_meta_device_takes_no_memory_and_can_be_filled():
    assert collection(2**31 - 1, "meta").describe().tables[0].rows == 2**31 - 1
    embeddings = collection(device="meta").to_empty(device="cpu")
    embeddings.reset_parameters()
    assert_same_bits(embeddings({"t": [5]})["t"], collection()({"t": [5]})["t"])


def test_keys_stay_when_the_module_is_moved(device):
    embeddings = te.EmbeddingCollection([te.KeyedTable("a", 4, 2), te.KeyedTable("b", 4, 2)]).double()
    before = embeddings({"a": [5], "b": [6]}).concat()
    assert_close(embeddings.float().to(device).eval()({"a": [5], "b": [6]}).concat(), before)


def test_a_torch_optimizer_is_refused_before_it_changes_anything():
    embeddings = collection()
    before = embeddings({"t": [5]})["t"]
    before.sum().backward()
    with pytest.raises(RuntimeError, match=r"SGD cannot train a keyed table.*te\.optim"):
        torch.optim.SGD(embeddings.parameters(), 0.1).step()
    assert_same_bits(embeddings({"t": [5]})["t"], before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity"),
        ({"capacity": 2**31}, "capacity"),
        ({"evict": "fifo"}, "evict"),
        ({"admit_after": 0}, "admit_after"),
        ({"admit_after": 2**16}, "admit_after"),
        ({"admission_window": 9}, "admit_after"),
        ({"initializer": te.init.Orthogonal()}, "Orthogonal"),
    ],
)
def test_a_bad_declaration_names_the_table_and_the_argument(options, message):
    with pytest.raises(ValueError, match=f"table 't'.*{message}"):
        collection(**options)


def test_a_keyed_table_cannot_be_tied_or_written_as_a_proto():
    embeddings = te.EmbeddingCollection([te.KeyedTable("a", 4, 2), te.Table("b", 4, 2)])
    for target, source in ("ab", "ba"):
        with pytest.raises(ValueError, match="cannot be tied"):
            embeddings.tables[target].weight = embeddings.tables[source].weight
    with pytest.raises(ValueError, match="keyed tables"):
        embeddings.to_proto(8)
