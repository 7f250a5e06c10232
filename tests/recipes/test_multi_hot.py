import criteo_multi_hot as recipe
import numpy as np
import pytest
import recipe_runs
import torch


@pytest.mark.slow
def test_the_small_model_predicts_the_last_days_clicks(run_recipe, generated):
    (auc,) = run_recipe(recipe, generated / "multi_hot")
    assert auc > 0.7  # a constant has 0.5


@pytest.mark.xla
@pytest.mark.slow
def test_a_mesh_learns_what_the_cpu_does_and_stops_compiling(generated, tmp_path):
    on_the_cpu = recipe_runs.multi_hot(generated)
    on_a_mesh = recipe_runs.in_new_process(recipe_runs.multi_hot, generated, "xla", 4, tmp_path)
    assert on_a_mesh["rows a shard"]["C1"] == recipe.SMALL.most_rows // 4
    assert on_a_mesh["losses"] == pytest.approx(on_the_cpu["losses"], rel=1e-3)
    torch.testing.assert_close(on_a_mesh["chances"], on_the_cpu["chances"], atol=1e-3, rtol=0)
    assert len(on_a_mesh["compiles"]) == 45  # three days of 15 whole batches
    assert on_a_mesh["compiles"][2] == on_a_mesh["compiles"][-1]
    assert on_a_mesh["fallbacks"] == []


def test_the_full_size_is_mlperfs():
    with torch.device("meta"):
        model = recipe.Clicks([], recipe.FULL).model
    shapes = [table.weight.shape for table in model.embeddings.tables.values()]
    assert (len(shapes), sum(rows for rows, _ in shapes), sum(recipe.BAG_SIZES)) == (26, 204_184_588, 214)
    assert [cross[0].weight.shape for cross in model.crosses] == [(512, 27 * 128)] * 3


def test_a_day_is_read_as_numpy_loads_it(generated):
    day = generated / "multi_hot/day_1"
    numbers, bags, clicks = zip(*recipe.read_day(day, 1500), strict=True)
    assert list(map(len, clicks)) == [1500, 1500, 1000]
    np.testing.assert_array_equal(torch.cat(numbers), np.load(f"{day}_dense.npy"))
    np.testing.assert_array_equal(torch.cat(clicks), np.load(f"{day}_labels.npy")[:, 0])
    with np.load(f"{day}_sparse_multi_hot.npz") as archive:
        for table, parts in enumerate(zip(*bags, strict=True)):
            assert parts[0].shape[1] == recipe.BAG_SIZES[table]
            np.testing.assert_array_equal(np.concatenate(parts), archive[str(table)])


def test_days_are_in_order_of_their_numbers(tmp_path):
    for day in (10, 9, 0):
        (tmp_path / f"day_{day}_labels.npy").touch()
    assert recipe.find_days(tmp_path) == [str(tmp_path / f"day_{day}") for day in (0, 9, 10)]
