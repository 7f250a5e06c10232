"""Each rank gets its own `extra` back."""

import pytest
import torch
from distributed.launch import run, run_here

import torchtpuemb as te


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def states_of(rank):
    return {
        "text": {"file": f"part-{rank}"},
        "values": torch.full((3,), rank),
        "shapes": [torch.ones(rank + 1, 2), *[torch.arange(2)] * rank],
        "alike": {"seen": {"a", "b", "c"}, "order": torch.arange(4)},
    }


def model_with(place, dense):
    model = torch.nn.Sequential(te.Embedding(5, 2, shard_over=place.shard_over), torch.nn.BatchNorm1d(2))
    model[1].running_mean.fill_(dense)
    return model


def save(place, folder):
    extra = {name: Holder(state) for name, state in states_of(place.rank).items()}
    extra |= {"module": model_with(place, place.rank + 1)[1], "average": model_with(place, place.rank + 1)}
    te.checkpoint.save(folder, model_with(place, 0), extra=extra | {f"of rank {place.rank}": Holder(7)})


def load(place, folder, names):
    extra = {name: Holder() for name in names}
    te.checkpoint.load(folder, model_with(place, 0), extra=extra)
    return {name: repr(holder.state) for name, holder in extra.items()}


def load_modules(place, folder, name):
    module = model_with(place, 0) if name == "average" else torch.nn.BatchNorm1d(2)
    te.checkpoint.load(folder, model_with(place, 0), extra={name: module})
    return next(module.buffers())[0].item()


def load_only_own(place, folder):
    with pytest.raises(ValueError, match="rank 0 saved no extra 'of rank 1'"):
        load(place, folder, ["of rank 1"])
    return load(place, folder, [f"of rank {place.rank}"])


@pytest.fixture(scope="module")
def of_two_ranks(tmp_path_factory):
    run("ranks", 2, save, folder := tmp_path_factory.mktemp("extras"))
    return folder


@pytest.mark.parametrize("name", ["text", "values", "shapes"])
def test_each_rank_gets_its_own_and_another_number_of_ranks_is_refused(of_two_ranks, name):
    assert run("ranks", 2, load, of_two_ranks, [name]) == [{name: repr(states_of(r)[name])} for r in (0, 1)]
    with pytest.raises(ValueError, match=f"each of 2 ranks saved its own extra '{name}'"):
        run_here(load, of_two_ranks, [name])


def test_a_module_is_each_ranks_own_unless_it_has_tables(of_two_ranks):
    assert run("ranks", 2, load_modules, of_two_ranks, "module") == [1, 2]
    assert run("ranks", 3, load_modules, of_two_ranks, "average") == [1, 1, 1]


def test_what_all_ranks_saved_alike_or_only_the_first_saved_loads_on_any_number(of_two_ranks):
    for found in run("ranks", 3, load, of_two_ranks, ["alike", "of rank 0"]):
        assert "tensor([0, 1, 2, 3])" in found["alike"] and found["of rank 0"] == "7"


def test_what_one_rank_saved_comes_back_to_it(of_two_ranks):
    assert run("ranks", 2, load_only_own, of_two_ranks) == [{"of rank 0": "7"}, {"of rank 1": "7"}]
