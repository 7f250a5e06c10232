"""A keyed table's keys and rows stay together, whatever torch does with them."""

import contextlib
import copy
import gc
import io
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from safetensors.torch import load_model, save_model
from support import assert_close, assert_same_bits, host
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrize, prune
from torch.optim import swa_utils

import torchtpuemb as te


def build(device="cpu", capacity=4, **options):
    tables = [te.KeyedTable("u", capacity, 2, **{"evict": "lru"} | options), te.Table("plain", 3, 2)]
    model = te.EmbeddingCollection(tables, device=device)
    return model, te.optim.Adagrad(model.parameters(), lr=0.5)


def step(model, optimizer, keys):
    model({"u": keys, "plain": [0] * len(keys)}).concat().sin().sum().backward()
    optimizer.step(), optimizer.zero_grad()


def by_key(model):
    state = te.retrieve(model, table_name="u")
    return dict(zip(state["keys"].tolist(), state["parameters"], strict=True))


def assert_serves(model, expected):
    assert sorted(by_key(model)) == sorted(expected)
    assert_close(model.eval()({"u": list(expected)})["u"], torch.stack(list(expected.values())))


def by_torch(**options):
    def start(model):
        averaged = swa_utils.AveragedModel(model, **options)
        return averaged.module, averaged.update_parameters

    return start


def by_hand(update):
    def start(model):
        twin, is_first = copy.deepcopy(model), iter([True])

        @torch.no_grad()
        def update_all(model):
            first = next(is_first, False)
            for average, current in zip(twin.parameters(), model.parameters(), strict=True):
                average.copy_(current) if first else update(average, current)

        return twin, update_all

    return start


def assign_data(average, current):
    average.data = 0.75 * average.data + 0.25 * current.data


AVERAGES = {
    "swa": (by_torch(), None),
    "swa with buffers": (by_torch(use_buffers=True), None),
    "ema": (by_torch(avg_fn=swa_utils.get_ema_avg_fn(0.75)), 0.25),
    "ema of lists": (by_torch(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.75)), 0.25),
    "lerp": (by_hand(lambda average, current: average.lerp_(current, 0.25)), 0.25),
    "mul and add": (by_hand(lambda a, c: a.data.mul_(0.75).add_(c.data, alpha=0.25)), 0.25),
    "differences": (by_hand(lambda a, c: a.copy_(a - 0.25 * (a - c))), 0.25),
    "out": (by_hand(lambda a, c: torch.lerp(a, c, 0.25, out=a)), 0.25),
    "data": (by_hand(assign_data), 0.25),
}


@pytest.mark.parametrize("kind", AVERAGES)
def test_an_average_follows_each_key_from_its_admission(kind, device):
    (start, share), (model, optimizer), expected = AVERAGES[kind], build(device), {}
    twin, update = start(model)
    for count, keys in enumerate([[1, 2], [2, 3], [3, 4], [5, 4], [6, 5], [6, 3]], 1):
        step(model, optimizer, keys), update(model)
        expected = {
            key: expected.get(key, row).lerp(row, share or 1 / count) for key, row in by_key(model).items()
        }
    assert model.describe().keyed[0].evictions == 2
    assert_serves(twin, expected)


def test_swapping_an_older_average_in_and_out_leaves_training_as_it_was(device):
    def train(swaps):
        torch.manual_seed(0)
        model, optimizer = build(device)
        step(model, optimizer, [1, 2, 3])
        average = copy.deepcopy(model)
        step(model, optimizer, [4, 5])
        model({"u": [5, 3]})["u"].sum().backward()
        for number in range(swaps):
            for ours, theirs in zip(model.parameters(), average.parameters(), strict=True):
                kept = theirs.data.clone()
                theirs.data.copy_(ours.data), ours.data.copy_(kept)
            assert sorted(by_key(model)) == [[1, 2, 3], [2, 3, 4, 5]][number]
        step(model, optimizer, [3, 6])
        return te.retrieve(model, optimizer, table_name="u")

    for swapped, untouched in zip(train(2).values(), train(0).values(), strict=True):
        assert_same_bits(swapped, untouched)


def test_a_copy_of_the_weight_brings_its_keys_back_and_the_slots_start_afresh(device):
    model, optimizer = build(device)
    step(model, optimizer, [1, 2])
    expected, kept = by_key(model), model.tables["u"].weight.detach().clone()
    step(model, optimizer, [6, 7, 8, 9])
    model.tables["u"].weight.data.copy_(kept)
    assert not te.retrieve(model, optimizer, table_name="u")["accumulators"].any()
    assert_serves(model, expected)


def test_tables_whose_rows_went_to_different_keys_are_not_averaged():
    first, second = build(), build()
    step(*first, [1]), step(*first, [2]), step(*second, [2]), step(*second, [1])
    before = by_key(first[0])
    with torch.no_grad(), pytest.raises(RuntimeError, match="keyed table 'u' have given their rows"):
        first[0].tables["u"].weight.lerp_(second[0].tables["u"].weight, 0.5)
    assert_serves(first[0], before)


def test_a_difference_between_a_table_and_its_older_copy_is_plain_arithmetic():
    model, optimizer = build()
    before = model.tables["u"].weight.detach().clone()
    step(model, optimizer, [1, 2])
    assert (before - model.tables["u"].weight.detach()).tolist() == (-host(model.tables["u"].weight)).tolist()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "keep", [copy.deepcopy, through_a_file, lambda s: {k: v.clone() for k, v in s.items()}]
)
def test_a_state_dict_follows_the_table_until_it_is_copied(keep, device):
    model, optimizer = build(device)
    step(model, optimizer, [1, 2])
    live = model.state_dict()
    early, expected_early = keep(live), by_key(model)
    step(model, optimizer, [6, 7, 8, 9])
    late, expected_late = keep(live), by_key(model)
    for state, expected in ((live, expected_late), (early, expected_early), (late, expected_late)):
        model.load_state_dict(state)
        assert_serves(model, expected)


def test_the_map_in_a_state_dict_can_be_copied_into_but_not_averaged():
    (model, _), source = build(), build()
    step(*source, [2**60 + 1, 2])
    for ours, theirs in zip(model.state_dict().values(), source[0].state_dict().values(), strict=True):
        ours.copy_(theirs)
    saved = model.state_dict()["tables.u._extra_state"]
    with pytest.raises(RuntimeError, match="can be copied, but not computed"):
        saved.copy_(0.5 * saved + 0.5 * saved)
    assert_serves(model, by_key(source[0]))


@pytest.mark.parametrize(
    "parameters_of",
    [
        lambda model: dict(model.named_parameters()),
        lambda model: {name: weight.detach().clone() for name, weight in model.named_parameters()},
        lambda model: through_a_file(model.state_dict()),
    ],
)
def test_functional_call_reads_another_tables_rows_by_that_tables_keys(parameters_of):
    model, other = build(), build()
    step(*model, [3, 1]), step(*other, [1, 2, 3])
    found = functional_call(model[0].eval(), parameters_of(other[0]), {"u": [3, 2, 1, 0]})["u"]
    assert_same_bits(found, other[0].eval()({"u": [3, 2, 1, 0]})["u"])


def test_functional_call_admits_keys_to_the_tables_own_rows_but_not_to_computed_ones(device):
    model, _ = build(device)
    own = {name: weight.detach() for name, weight in model.named_parameters()}
    found = functional_call(model, own, {"u": [7, 5]})["u"]
    assert_serves(model, dict(zip([7, 5], host(found), strict=True)))

    doubled = {name: 2 * weight for name, weight in model.train().named_parameters()}
    functional_call(model, doubled, {"u": [7]})["u"].sum().backward()
    assert host(model.tables["u"].weight.grad)[:2].tolist() == [[0, 0], [2, 2]]
    with pytest.raises(RuntimeError, match=r"keyed table 'u' has no row.*functional_call"):
        functional_call(model, doubled, {"u": [8]})


@pytest.mark.parametrize(
    "change",
    [
        lambda table: parametrize.register_parametrization(table, "weight", nn.Tanh()),
        lambda table: prune.identity(table, "weight"),
    ],
)
def test_a_keyed_table_refuses_to_be_parametrized(change):
    model, _ = build()
    change(model.tables["u"])
    with pytest.raises(RuntimeError, match="keyed table 'u' cannot be parametrized"):
        model({"u": [1]})


def test_a_table_in_shared_memory_serves_and_trains_its_keys_but_admits_none():
    model, optimizer = build()
    step(model, optimizer, [1, 2])
    step(model.share_memory(), optimizer, [2])
    before = by_key(model)
    with pytest.raises(RuntimeError, match="shared memory"):
        model({"u": [3]})
    assert_serves(model, before)


def starting_rows(keys, **options):
    torch.manual_seed(0)
    return host(build(capacity=len(keys), **options)[0]({"u": keys})["u"])


@pytest.mark.parametrize("capacity", [300, 12_000], ids=["evicting", "roomy"])
def test_threads_each_get_their_own_keys_rows(capacity):
    requests = torch.arange(12_000).view(-1, 60) * 7919
    expected = starting_rows(requests.flatten())
    torch.manual_seed(0)
    model, interval = build(capacity=capacity)[0], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(torch.no_grad()(lambda keys: model({"u": keys})["u"]), requests))
    finally:
        sys.setswitchinterval(interval)
    assert_same_bits(torch.cat(found), expected)
    assert model.describe().keyed[0].admissions == 12_000


@pytest.mark.parametrize("options", [{}, {"evict": "lfu", "admit_after": 2}], ids=["at once", "waiting"])
def test_ctrl_c_at_any_moment_leaves_each_key_its_own_row(options):
    keys, chance = torch.arange(12).view(3, 4).repeat(1, 2), random.Random(0)
    expected = starting_rows(torch.arange(12))

    def interrupted_at(wanted):
        torch.manual_seed(0)
        model, moments = build(capacity=6, **options)[0], 0

        def count(frame, event, function):
            """Python runs a signal's handler when a function starts, and after a call into C."""
            nonlocal moments
            if event == "call" and frame.f_code.co_name == "<genexpr>":
                return  # closing one is reported as a call too, though no handler runs then
            if event == "c_return" and function.__name__ == "__enter__":
                return  # nor does one run before the block of a `with`, but for a fault of Python 3.14
            is_ours = "torchtpuemb" in frame.f_code.co_filename and event in ("call", "c_return")
            if is_ours and (moments := moments + 1) == wanted:
                signal.raise_signal(signal.SIGINT)

        model({"u": keys[0]})
        with pytest.raises(KeyboardInterrupt) if wanted else contextlib.nullcontext():
            sys.setprofile(count)
            try:
                model({"u": keys[1]})
            finally:
                sys.setprofile(None)
        for own in (keys[2], keys[1], keys[0]):
            assert_same_bits(model({"u": own})["u"], expected[own])
        return moments

    interrupted_at(None)  # compiles
    gc.collect(), gc.disable()  # an interrupt in a finalizer is lost
    try:
        for moment in chance.sample(range(1, interrupted_at(None)), 150):
            interrupted_at(moment)
    finally:
        gc.enable()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def served(model):
    """The vectors of the first keys, without admitting any."""
    with torch.no_grad():
        vectors = model.eval()({"u": list(range(9))})["u"].cpu()
    model.train()
    return vectors


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "average",
    [
        lambda old, new: (old + new) / 2,
        lambda old, new: old - 0.1 * (old - new),
        lambda old, new: old.float().contiguous().lerp_(new.float(), 0.1),
        lambda old, new: through_a_file(0.9 * old + 0.1 * new),
    ],
)
def test_a_running_average_of_rows_that_never_change_equals_them(average):
    model, _ = build()
    weight, standing_still = model.tables["u"].weight, te.optim.SGD(model.parameters(), lr=0.0)
    step(model, standing_still, [1, 2, 3])
    running = weight.detach().clone()
    for keys in [[4], [5, 6], [7]]:
        step(model, standing_still, keys)
        running = average(running, weight.detach())
    expected = served(model)
    weight.detach().copy_(running)
    assert_close(served(model), expected)


def test_an_average_of_a_state_dicts_floats_loads_under_the_newest_keys():
    (model, _), (other, _) = build(), build()
    standing_still = te.optim.SGD(model.parameters(), lr=0.0)
    step(model, standing_still, [1, 2, 3, 4])
    shadow = copy.deepcopy(model.state_dict())
    step(model, standing_still, [5, 6])
    for name, value in model.state_dict().items():
        if value.is_floating_point():
            shadow[name].mul_(0.9).add_(value, alpha=0.1)
    other.load_state_dict(through_a_file(shadow))
    assert_close(served(other), served(model))


def test_copies_with_different_keys_are_not_stacked():
    model, optimizer = build()
    old, new = model.tables["u"].weight.detach().clone(), model.tables["u"].weight.detach()
    assert torch.stack([old, new]).shape == (2, 4, 2)
    step(model, optimizer, [1])
    with pytest.raises(RuntimeError, match="different keys"):
        torch.stack([old, new])


def test_running_an_average_in_training_mode_evicts_nothing():
    model, optimizer = build()
    averaged = swa_utils.AveragedModel(model)
    for keys in [[1, 2], [3, 4]]:
        step(model, optimizer, keys), averaged.update_parameters(model)
    before = served(averaged)
    averaged({"u": [5, 6]})  # as `update_bn` does
    assert_same_bits(served(averaged), before)


def swap_by_loading(model, older):
    own = copy.deepcopy(model.state_dict())
    model.load_state_dict(older.state_dict()), served(model), model.load_state_dict(own)


def swap_by_assigning(model, older):
    own, model.tables["u"].weight = model.tables["u"].weight, nn.Parameter(older.tables["u"].weight.detach())
    model.tables["u"].weight = own


@pytest.mark.parametrize("swap", [swap_by_loading, swap_by_assigning])
def test_trying_older_weights_and_going_back_leaves_training_as_it_was(swap):
    def run(swap):
        torch.manual_seed(0)
        model, optimizer = build()
        step(model, optimizer, [1, 2, 3, 4])
        older = copy.deepcopy(model)
        step(model, optimizer, [5]), swap(model, older), step(model, optimizer, [3, 6])
        return served(model)

    assert_same_bits(run(swap), run(lambda *_: None))


def test_a_state_dict_from_before_a_move_keeps_the_keys_of_its_rows():
    (model, optimizer), (other, _) = build(), build()
    step(model, optimizer, [1, 2, 3, 4])
    state, expected = model.state_dict(), served(model)
    step(model.double(), te.optim.SGD(model.parameters()), [5, 6])
    other.load_state_dict(state)
    assert_same_bits(served(other), expected)


def test_safetensors_saves_a_model_with_its_keys(tmp_path):
    model, other = (te.EmbeddingCollection([te.KeyedTable("u", 4, 2)]) for _ in range(2))
    model({"u": [3, 7]})
    save_model(model, tmp_path / "model"), load_model(other, tmp_path / "model")
    assert_same_bits(served(other), served(model))


def test_training_goes_on_after_a_state_dict_is_sent_to_another_process():
    model, optimizer = build()
    step(model, optimizer, [1, 2])
    ForkingPickler.dumps(model.state_dict())
    step(model, optimizer, [9])
    assert sorted(by_key(model)) == [1, 2, 9]
