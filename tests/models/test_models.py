import itertools

import pytest
import torch

import torchtpuemb as te
from torchtpuemb import models

BATCH, ROWS, DIM = 6, 11, 4


def collection(dims, device="cpu"):
    tables = [te.Table(name, rows=ROWS, dim=dim) for name, dim in dims.items()]
    return te.EmbeddingCollection(tables, [te.Feature(name, table=name) for name in dims], device=device)


def inputs(model, numeric=3):
    """Numbers, ids, and the rows that the ids pick, read straight from the tables."""
    tables = model.embeddings.tables
    ids = {name: torch.randint(ROWS, (BATCH,)) for name in tables}
    return torch.randn(BATCH, numeric), ids, {name: tables[name].weight.detach()[ids[name]] for name in ids}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_an_mlp_has_the_layers_that_it_is_given():
    mlp = models.Mlp(3, [5, models.Layer(2, torch.nn.Tanh, dropout=0.5)], outputs=4).eval()
    first, second, last = (layer for layer in mlp if isinstance(layer, torch.nn.Linear))
    x = torch.randn(BATCH, 3)
    torch.testing.assert_close(mlp(x), last(second(first(x).relu()).tanh()))
    assert not torch.equal(mlp.train()(x), mlp(x))


@pytest.mark.parametrize("numeric", [0, 3])
def test_dlrm_takes_the_dot_product_of_every_pair_once(numeric):
    model = models.DLRM(collection(dict.fromkeys("abc", DIM)), numeric, [8, DIM] if numeric else [], [8])
    numbers, ids, rows = inputs(model, numeric)
    dense = [model.bottom(numbers)] if numeric else []
    dots = [(a * b).sum(1, keepdim=True) for a, b in itertools.combinations([*dense, *rows.values()], 2)]
    torch.testing.assert_close(model(numbers, ids), model.top(torch.cat(dense + dots, 1)))


def test_dcn_multiplies_each_cross_layer_by_the_first_input():
    model = models.DCNv2(collection({"a": 2, "b": 5}), 3, [8], cross_layers=2, outputs=3)
    numbers, ids, rows = inputs(model)
    x0 = torch.cat([numbers, rows["a"], rows["b"]], 1)
    first, second = model.crosses
    x1 = x0 * (x0 @ first.weight.T + first.bias) + x0
    torch.testing.assert_close(model(numbers, ids), model.mlp(x0 * (x1 @ second.weight.T + second.bias) + x1))


def test_dcn_crosses_what_its_bottom_layers_make_of_the_numbers():
    model = models.DCNv2(collection({"a": 2}), 3, [8], cross_layers=1, bottom=[5])
    numbers, ids, rows = inputs(model)
    x0 = torch.cat([model.bottom[0](numbers).relu(), rows["a"]], 1)
    torch.testing.assert_close(model(numbers, ids), model.mlp(x0 * model.crosses[0](x0) + x0))


def test_wide_and_deep_adds_the_wide_rows_wherever_they_are_declared():
    embeddings = collection({"w": 2, "a": 3, "v": 2, "u": 2, "b": 5})
    model = models.WideAndDeep(embeddings, 3, [8], wide=["u", "v", "w"], outputs=2)
    numbers, ids, rows = inputs(model)
    deep = model.mlp(torch.cat([numbers, rows["a"], rows["b"]], 1))
    torch.testing.assert_close(model(numbers, ids), deep + rows["u"] + rows["v"] + rows["w"])


@pytest.mark.parametrize("biases", [[], ["p", "q"]])
def test_matrix_factorization_is_the_mean_plus_the_biases_plus_a_dot_product(biases):
    embeddings = collection({"user": DIM, **dict.fromkeys(biases, 1), "item": DIM})
    model = models.MatrixFactorization(embeddings, biases, mean=3.5)
    _, ids, rows = inputs(model)
    dot = torch.einsum("bd,bd->b", rows["user"], rows["item"])[:, None]
    torch.testing.assert_close(model(None, ids), 3.5 + sum(rows[name] for name in biases) + dot)


def test_two_towers_score_every_query_against_every_candidate():
    model = models.TwoTower(collection({"user": 3, "item": 5}), ["user"], ["item"], DIM, temperature=0.5)
    _, ids, rows = inputs(model)
    queries = model.query_tower(rows["user"])
    candidates = model.candidate_tower(model.embeddings.tables["item"].weight.detach())
    expected = torch.cosine_similarity(queries[:, None], candidates, dim=2) / 0.5
    torch.testing.assert_close(model({"user": ids["user"], "item": torch.arange(ROWS)}), expected)


def test_the_retrieval_loss_corrects_for_sampling_and_forgives_repeats():
    model = models.TwoTower(collection({"user": 3, "item": 5}), ["user"], ["item"], DIM)
    scores, items, probabilities = torch.randn(3, 3), torch.tensor([7, 2, 7]), torch.tensor([0.5, 0.1, 0.5])
    odds = scores.exp() / probabilities
    rivals = [[0, 1], [0, 1, 2], [1, 2]]
    expected = -sum((odds[i, i] / odds[i, rivals[i]].sum()).log() for i in range(3)) / 3
    torch.testing.assert_close(model.loss(scores, items, probabilities), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: models.DLRM(collection({"a": 2, "b": 3}), 1, [2], []), r"one dim, got \[2, 3\]"),
        (lambda: models.DLRM(collection({"a": 2}), 1, [8], []), "tables' dim, 2"),
        (lambda: models.DCNv2(collection({"a": 2}), 0, [], bottom=[2]), "has no bottom layers"),
        (lambda: models.WideAndDeep(collection({"a": 2}), 1, [], ["a"]), "need tables of dim 1"),
        (lambda: models.WideAndDeep(collection({"a": 2}), 1, [], ["b"]), "'b' is not one of"),
        (lambda: models.MatrixFactorization(collection({"a": 2})), "two features of one dim"),
    ],
)
def test_a_model_that_does_not_fit_its_tables_says_so(build, message):
    with pytest.raises(ValueError, match=message):
        build()


BUILDERS = {
    "perceptron": lambda e: models.Perceptron(e, 3, [models.Layer(8, dropout=0.1)], input_dropout=0.1),
    "wide and deep": lambda e: models.WideAndDeep(e, 3, [8], wide=["w"]),
    "dlrm": lambda e: models.DLRM(e, 3, [DIM], [8]),
    "dcn": lambda e: models.DCNv2(e, 3, [8], rank=2),
    "matrix factorization": lambda e: models.MatrixFactorization(e, ["w"]),
    "two towers": lambda e: models.TwoTower(e, ["a"], ["b"], DIM),
}


@pytest.mark.xla
@pytest.mark.parametrize("name", BUILDERS)
def test_a_model_trains_on_xla_without_fallbacks_or_recompiles(name):
    from torch_xla.debug import metrics

    device = te.xla_device()
    dims = {"a": DIM, "b": DIM} | ({} if name in ("dlrm", "two towers") else {"w": 1})
    model = BUILDERS[name](collection(dims, device)).to(device)
    optimizer = te.optim.Adagrad(model.parameters(), lr=0.1)
    metrics.clear_counters()
    compiles = []
    for _ in range(12):
        ids = {feature: torch.randperm(ROWS)[:BATCH] for feature in dims}
        if name == "two towers":
            loss = model.loss(model(ids), ids["b"].to(device), torch.rand(BATCH).to(device))
        else:
            numeric = None if name == "matrix factorization" else torch.randn(BATCH, 3).to(device)
            loss = model(numeric, ids).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        compiles.append(te.backends.xla.xla.compiles())
    assert [counter for counter in metrics.counter_names() if counter.startswith("aten::")] == []
    assert 0 < compiles[3] == compiles[-1]
