"""`load(strict=False)` takes what fits, leaves the rest, and says which is which."""

import daily
import pytest
import torch
from distributed.launch import Place, each_kind, run, run_here
from torch import nn

import torchtpuemb as te


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def by_key(state):
    names = [name for name in state if name.startswith("keyed/") and name != "keyed/keys"]
    return dict(zip(state["keyed/keys"].tolist(), torch.cat([state[n] for n in names], 1), strict=True))


def check_resized(saved, before, report, after, rows, capacity):
    for name in saved:
        if name.startswith(("wide", "narrow", "half")):
            assert_same(after[name], torch.cat([saved[name][:rows], before[name][daily.ROWS :]]))
    then, now = by_key(saved), by_key(after)
    assert len(now) == min(len(then), capacity)
    assert_same(now, {key: then[key] for key in now})
    assert_same(after["head"], saved["head"])
    assert report.resized["tables.tables.wide.weight"] == (daily.ROWS, rows)
    assert report.resized["tables.tables.keyed.weight"] == (200, capacity)
    assert sum(report.dropped_keys.values()) == len(then) - len(now)
    assert not (report.new or report.gone or report.skipped)


@pytest.mark.parametrize("sizes", [(500, 333), (100, 70)])
def test_tables_of_other_sizes_keep_their_rows_slots_and_keys(device, sizes, tmp_path):
    saved = run_here(daily.day, tmp_path, 0)[1]
    check_resized(saved, *daily.warm_start(Place(device=device), tmp_path, *sizes), *sizes)


@each_kind(devices=4, ranks=3)
def test_they_do_so_on_other_shards(cluster, tmp_path):
    saved = run("ranks", 2, daily.day, tmp_path, 0)[0][1]
    for sizes in [(500, 333), (100, 70)]:
        for result in run(*cluster, daily.warm_start, tmp_path, *sizes):
            check_resized(saved, *result, *sizes)


def test_a_grown_model_trains_on_as_the_old_one_does(tmp_path):
    old, new = daily.build(Place()), daily.build(Place(), rows=400, capacity=300, seed=1)
    for ids in (range(30), range(20, 50)):
        daily.step(*old, list(ids))
    te.checkpoint.save(tmp_path, *old)
    te.checkpoint.load(tmp_path, *new, strict=False)
    for pair in (old, new):
        daily.step(*pair, list(range(40, 70)))
    wanted, found = daily.everything(*old), daily.everything(*new)
    for name in wanted.keys() - {"map", "half/parameters"}:  # whose rounding follows the table's length
        assert_same(found[name][: len(wanted[name])], wanted[name])


@pytest.mark.parametrize(("evict", "kept"), [("lru", {4, 5}), ("lfu", {1, 5}), (None, {1, 2})])
def test_a_smaller_capacity_keeps_the_keys_that_the_policy_would(evict, kept, tmp_path):
    model = te.EmbeddingCollection([te.KeyedTable("t", 8, 2, evict=evict)])
    for keys in ([1, 1, 1], [2], [3], [4], [5, 5]):
        model({"t": torch.tensor(keys)})
    te.checkpoint.save(tmp_path, model)
    small = te.EmbeddingCollection([te.KeyedTable("t", 2, 2, evict=evict)])
    assert te.checkpoint.load(tmp_path, small, strict=False).dropped_keys == {"tables.t.weight": 3}
    assert set(small.tables["t"].keys().tolist()) == kept
    batch = {"t": torch.tensor(sorted(kept))}
    assert_same(small.eval()(batch)["t"], model.eval()(batch)["t"])


def trained(tables, outputs=1, rule=te.optim.Adagrad, lr=0.1):
    """After a step, with a stock optimizer for the dense layers."""
    model = nn.ModuleDict(
        {"t": te.EmbeddingCollection(tables), "a": nn.Linear(2, 2), "b": nn.Linear(2, outputs)}
    )
    dense = torch.optim.Adagrad([*model.a.parameters(), *model.b.parameters()])
    optimizer = te.optim.Combined([rule(model.t.parameters(), lr=lr), dense])
    take_step(model, optimizer)
    return model, optimizer


def take_step(model, optimizer):
    vectors = model.t(dict.fromkeys(model.t.tables, torch.arange(3))).concat()
    (vectors.square().sum() + model.b(model.a(vectors[:, :2])).sum()).backward()
    optimizer.step()
    optimizer.zero_grad()


def test_tables_may_be_new_gone_reordered_or_of_another_width_or_kind(tmp_path):
    plain = [te.Table(name, 5, 2) for name in ("gone", "same", "wider", "to keys")]
    old = trained([*plain, te.KeyedTable("to ids", 5, 2), te.KeyedTable("wider keys", 5, 2)])
    te.checkpoint.save(tmp_path, *old)
    tables = [
        te.Table("same", 5, 2),
        te.Table("new", 5, 2),
        te.Table("wider", 5, 3),
        te.Table("to ids", 5, 2),
    ]
    new = trained([*tables, te.KeyedTable("to keys", 5, 2), te.KeyedTable("wider keys", 5, 3)], 3, lr=0.5)
    before, head = te.retrieve_all(*new), new[1].state[new[0].b.weight]["sum"].clone()
    with pytest.raises(ValueError, match="strict=False"):
        te.checkpoint.load(tmp_path, *new)
    assert_same(te.retrieve_all(*new), before)

    report = te.checkpoint.load(tmp_path, *new, strict=False)
    assert_same(te.retrieve_all(*new), before | {"same": te.retrieve(*old, table_name="same")})
    assert_same(new[1].state[new[0].a.weight], old[1].state[old[0].a.weight])
    assert_same(new[1].state[new[0].b.weight]["sum"], head)
    assert new[1].param_groups[0]["lr"] == 0.1
    assert report.loaded == ["t.tables.same.weight", "a.weight", "a.bias"]
    assert report.new == ["t.tables.new.weight", "t.tables.to keys._extra_state"]
    assert report.gone == ["t.tables.gone.weight", "t.tables.to ids._extra_state"]
    skipped = [f"t.tables.{name}.weight" for name in ("wider", "to ids", "to keys", "wider keys")]
    assert report.skipped.keys() == {*skipped, "t.tables.wider keys._extra_state", "b.weight", "b.bias"}
    assert "skipped: b.bias, as b.bias was saved with shape [1], but has [3]" in str(report)
    take_step(*new)


def test_under_another_algorithm_the_rows_come_and_the_slots_start_afresh(tmp_path):
    te.checkpoint.save(tmp_path, *(old := trained([te.KeyedTable("t", 5, 2)])))
    new = trained([te.KeyedTable("t", 5, 2)], rule=te.optim.Adam, lr=0.5)
    report = te.checkpoint.load(tmp_path, *new, strict=False)
    assert report.skipped == {
        "the optimizer's state of t.tables.t.weight": "it is of the rule adagrad, not of the rule adam"
    }
    state = te.retrieve(*new, table_name="t")
    assert_same(state["parameters"], te.retrieve(*old, table_name="t")["parameters"])
    assert not state["momenta"].any() and new[1].param_groups[0]["lr"] == 0.5


def test_an_optimizer_or_an_extra_that_was_not_saved_is_reported(tmp_path):
    te.checkpoint.save(tmp_path, saved := trained([te.Table("t", 5, 2)])[0])
    model, optimizer = trained([te.Table("t", 5, 2)])
    extra = {"schedule": torch.optim.lr_scheduler.StepLR(optimizer, 3)}
    report = te.checkpoint.load(tmp_path, model, optimizer, extra=extra, strict=False)
    assert list(report.skipped) == ["extra 'schedule'", "the optimizer"]
    assert_same(model.state_dict(), saved.state_dict())


def with_extras(layers, rows):
    """After a step. Each layer has a param group, and both optimizers are extras."""
    model = nn.ModuleDict({"table": te.Embedding(rows, 2), **{name: nn.Linear(2, 2) for name in layers}})
    dense = torch.optim.Adam([{"params": model[name].parameters()} for name in layers])
    extra = {"dense": dense, "rows": te.optim.Adagrad(model.table.parameters())}
    sum(model[name](model.table(torch.arange(3))).square().sum() for name in layers).backward()
    for optimizer in extra.values():
        optimizer.step()
    return model, extra | {"schedule": torch.optim.lr_scheduler.StepLR(dense, 3)}


def test_optimizers_among_the_extras_are_matched_by_name_too(tmp_path):
    (old, saved), (new, extra) = with_extras("bc", 5), with_extras("ab", 8)
    te.checkpoint.save(tmp_path, old, extra=saved)
    own = extra["dense"].state[new.a.weight]["exp_avg"].clone()
    report = te.checkpoint.load(tmp_path, new, extra=extra, strict=False)
    assert_same(extra["dense"].state[new.a.weight]["exp_avg"], own)
    assert_same(extra["dense"].state[new.b.weight], saved["dense"].state[old.b.weight])
    found, wanted = (te.retrieve(*pair, table_id=0) for pair in ((new, extra["rows"]), (old, saved["rows"])))
    assert_same(found["accumulators"][:5], wanted["accumulators"])
    assert list(report.skipped) == ["extra 'schedule'"]


def test_where_everything_fits_it_is_a_strict_load(tmp_path):
    saved = run_here(daily.day, tmp_path, 0)[1]
    _, report, loaded = run_here(daily.warm_start, tmp_path, daily.ROWS, 200)
    assert_same(loaded, saved)
    assert str(report) == "entries loaded: 7"
