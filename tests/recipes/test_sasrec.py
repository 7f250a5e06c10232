import movielens_sasrec as recipe
import pytest
import recipe_runs
import torch


@pytest.fixture(scope="module")
def unsharded(generated):
    return recipe_runs.sasrec(generated)


@pytest.mark.slow
def test_sasrec_finds_the_next_film_twice_as_often_as_popularity(run_recipe, generated):
    ours, most_popular = run_recipe(recipe, generated / "movielens/u.data", "--epochs", 8, lines=2)
    assert ours > 2 * most_popular > 0


@pytest.mark.parametrize(("device", "shards"), [("cpu", 2), pytest.param("xla", 4, marks=pytest.mark.xla)])
@pytest.mark.slow
def test_sharded_sasrec_learns_what_one_table_does(unsharded, generated, device, shards, tmp_path):
    sharded = recipe_runs.in_new_process(recipe_runs.sasrec, generated, device, shards, tmp_path)
    assert sharded["rows a shard"]["film"] == -(-unsharded["rows a shard"]["film"] // shards)
    assert sharded["losses"] == pytest.approx(unsharded["losses"], rel=1e-4)
    assert sharded["recall"] == pytest.approx(unsharded["recall"])
    second_epoch = sharded["compiles"][len(sharded["compiles"]) // 2 :]
    assert len(set(second_epoch)) == (device == "xla")
    assert set(sharded["fallbacks"]) <= {"aten::_local_scalar_dense"}  # Lightning reads the logged recall


def test_films_are_in_order_of_time_and_short_timelines_are_dropped(tmp_path):
    rows = ["7 5 1 30", "2 1 1 10", "7 9 1 20", "7 3 1 20", "7 4 1 5"]
    (tmp_path / "u.data").write_text("\n".join(rows))
    (films,), (times,) = recipe.read_timelines(tmp_path / "u.data")
    assert (films.tolist(), times.tolist()) == ([4, 9, 3, 5], [5, 20, 20, 30])


@pytest.mark.parametrize("length", [4, recipe.LENGTH + 3, recipe.LENGTH + 4, 3 * recipe.LENGTH])
def test_every_film_is_a_target_once_but_the_first_and_the_two_held_out(length):
    windows = recipe.training_windows([torch.arange(1, length + 1)])
    targets = windows[:, 1:]
    assert sorted(targets[targets != recipe.PADDING].tolist()) == list(range(2, length - 1))
    assert windows.max() == length - 2


def test_a_query_knows_nothing_of_later_films():
    model = recipe.SASRec(films=10, dropout=0).eval()
    with torch.no_grad():
        queries = model({"history": recipe.padded([torch.tensor([1, 2, 3]), torch.tensor([1, 2])], 5)})
    torch.testing.assert_close(queries[0, :2], queries[1, :2])
    assert not torch.allclose(queries[0, 2], queries[1, 2])


def test_the_recall_is_that_of_ranking_every_unseen_film_by_hand(generated):
    timelines, times = recipe.read_timelines(generated / "movielens/u.data")
    module = recipe.NextFilm(timelines, times)
    trainer = recipe.make_trainer("cpu", 1, max_epochs=2)
    trainer.fit(module)
    (test,) = trainer.test(module, verbose=False)

    model, hits = module.model.eval(), 0
    weight = model.embeddings.tables["film"].weight.detach()
    for timeline in timelines:
        history = timeline[:-1][-recipe.LENGTH :]
        scores = weight @ model({"history": history[None]})[0, len(history) - 1].detach()
        scores[[recipe.PADDING, *timeline[:-1].tolist()]] = -torch.inf
        hits += timeline[-1] in scores.topk(recipe.TOP).indices
    assert hits > 0
    assert test["recall"] == pytest.approx(hits / len(timelines))
