"""What works on torch's embeddings gives the same result on ours, or an error that names the feature."""

import copy
import io
import warnings

import pytest
import torch
from support import Twins, assert_close, assert_same_bits, dense_lookup
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call

import torchtpuemb as te

IDS = torch.tensor([[1, 2, 0], [2, 4, 4]])
pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit.script")


def loss_of(table):
    return lambda weight, ids=IDS: functional_call(table, {"weight": weight}, ids).sin().sum()


def by_dual_numbers(table, weight):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss_of(table)(forward_ad.make_dual(weight, weight.cos()))).tangent


TRANSFORMS = {
    "grad": lambda table, weight: torch.func.grad(loss_of(table))(weight),
    "hessian": lambda table, weight: torch.func.hessian(loss_of(table))(weight),
    "jvp": lambda table, weight: torch.func.jvp(loss_of(table), (weight,), (weight.cos(),))[1],
    "dual numbers": by_dual_numbers,
    "vmap over ids": lambda table, weight: torch.vmap(table)(IDS[:, None]),
    "vmap over weights": lambda table, weight: torch.vmap(loss_of(table))(torch.stack([weight, 2 * weight])),
    "gradient of each example": lambda table, weight: torch.vmap(torch.func.grad(loss_of(table)), (None, 0))(
        weight, IDS[:, None]
    ),
}


class SummedByHand(nn.Embedding):
    """The mean of a bag, since torch's own bag has no forward-mode AD."""

    def forward(self, ids):
        is_real = (ids != self.padding_idx)[..., None]
        return (super().forward(ids) * is_real).sum(-2) / is_real.sum(-2)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    ("ours", "stock", "padding_idx"),
    [(te.Embedding, nn.Embedding, None), (te.Embedding, nn.Embedding, 2), (te.EmbeddingBag, SummedByHand, 2)],
)
def test_a_transform_gives_what_it_gives_on_torchs_table(transform, ours, stock, padding_idx):
    if padding_idx is not None and ours is te.Embedding and transform in ("jvp", "dual numbers", "hessian"):
        pytest.skip("torch's own two modes of AD disagree on whether the padding row is a constant")
    weight = torch.randn(5, 2)
    tables = [kind.from_pretrained(weight.clone(), False, padding_idx=padding_idx) for kind in (ours, stock)]
    assert_close(*(TRANSFORMS[transform](table, weight) for table in tables))


@pytest.mark.parametrize("device", ["cpu", "eager"], indirect=True)
def test_a_collection_of_ragged_weighted_bags_is_transformed(device):
    twins = Twins(device)
    batch, given = twins.batch(), {name: p.detach().clone() for name, p in twins.ours.named_parameters()}
    found = torch.func.grad(lambda own: (functional_call(twins.ours, own, batch).concat() - 1).square().sum())
    twins.losses(batch)[1].backward()
    for ours, plain in zip(found(given).values(), twins.plain, strict=True):
        assert_close(ours, plain.grad)
    scaled = torch.vmap(lambda x: x * twins.ours(batch)["b"])(torch.tensor([2.0]))
    assert_close(scaled[0], 2 * dense_lookup(twins.plain[1], batch["b"], "mean"))


def test_the_tangent_of_a_bags_weights_is_kept():
    bag = te.EmbeddingBag(5, 2, mode="sum")
    _, tangent = torch.func.jvp(lambda w: bag(IDS, None, w), (torch.ones(2, 3),), (torch.ones(2, 3),))
    assert_close(tangent, bag.weight[IDS].sum(1))


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        (lambda: te.Embedding(5, 2, max_norm=1.0), "max_norm"),
        (lambda: te.Embedding(5, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
    ],
)
def test_what_needs_the_host_names_the_transform(table, reason):
    with pytest.raises(NotImplementedError, match=rf"{reason}.*torch\.func, vmap or forward-mode"):
        torch.vmap(table())(IDS)


def test_a_keyed_table_names_the_transform():
    model = te.EmbeddingCollection([te.KeyedTable("u", 5, 2)])
    with pytest.raises(NotImplementedError, match=r"'u' is keyed.*torch\.func"):
        torch.vmap(lambda ids: model({"u": ids})["u"])(IDS)


def test_torch_export_is_sent_to_ours():
    with pytest.raises(RuntimeError, match=r"te\.export"):
        torch.export.export(te.Embedding(5, 2), (IDS,), strict=False)


@pytest.mark.parametrize("ids_device", ["cpu", "meta"])
def test_the_meta_device_gives_shapes(ids_device):
    ids = IDS.to(ids_device)
    assert te.Embedding(5, 4, padding_idx=0, max_norm=1.0, device="meta")(ids).shape == (2, 3, 4)
    for mode in ("sum", "mean", "max"):
        assert te.EmbeddingBag(5, 4, mode=mode, device="meta")(ids[0], ids[0, :2]).shape == (2, 4)
    features = [te.Feature("a", "a"), te.Feature("u", "u"), te.Feature("s", "a", max_sequence_length=7)]
    model = te.EmbeddingCollection(
        [te.Table("a", 10**10, 4), te.KeyedTable("u", 9, 2)], features, device="meta"
    )
    out = model(dict.fromkeys("aus", ids))
    assert (out.concat().shape, out["s"].shape, out.mask("s").shape) == ((2, 6), (2, 7, 4), (2, 7))
    assert out["u"].is_meta


def test_ids_on_the_meta_device_are_refused_by_a_real_table():
    with pytest.raises(ValueError, match="feature 'input': the ids are on the meta device"):
        te.Embedding(5, 2)(IDS.to("meta"))


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def test_a_weight_goes_through_torch_save_and_the_default_load(device):
    declared = te.proto.OptimizationParameters(adagrad={}, learning_rate={"constant": 1})
    tables = [te.Table("a", 5, 2), te.KeyedTable("u", 3, 2, optimizer=declared), te.Table("lone", 4, 3)]
    model = te.EmbeddingCollection(tables, device=device)
    model({"u": [7]})
    for weight in model.parameters():
        loaded = through_a_file(weight)
        assert isinstance(loaded, nn.Parameter)
        assert_same_bits(loaded, weight)


def test_every_config_goes_through_the_default_load():
    initializers = [
        getattr(te.init, field.message_type.name)() for field in te.proto.Initializer.DESCRIPTOR.fields
    ]
    configs = [
        *(te.Table("a", 5, 2, initializer=initializer) for initializer in initializers),
        te.KeyedTable(
            "u",
            5,
            2,
            optimizer=te.proto.OptimizationParameters(adagrad={}, learning_rate={"constant": 1}),
            evict="lru",
        ),
        te.Feature("f", "a", bags_per_example=(2,)),
        te.proto.TPUEmbeddingConfiguration(table_descriptor=[{"name": "a"}]),
        te.proto.OptimizationParameters(),
    ]
    assert through_a_file(configs) == configs


@pytest.mark.parametrize("convert", [nn.Module.double, nn.Module.bfloat16])
def test_converting_one_table_of_a_collection_converts_it_alone(convert):
    twins = Twins("cpu")
    before = twins.ours(batch := twins.batch())
    dtype = convert(nn.Linear(1, 1)).weight.dtype
    convert(twins.ours.tables["b"])
    for model in (twins.ours, twins.ours.cpu(), copy.deepcopy(twins.ours), te.export(twins.ours)):
        out = model(batch)
        assert [vectors.dtype for vectors in out.values()] == [torch.float32, dtype, torch.float32]
        assert_close(out["b"].float(), before["b"], rtol=1e-2)


def test_a_tied_half_precision_model_is_refused_before_anything_changes():
    model = nn.Sequential(nn.Embedding(20, 8), nn.Embedding(20, 8), nn.Linear(8, 20, bias=False))
    model[2].weight = model[1].weight
    with pytest.raises(TypeError, match=r"'1' is tied to '2' in torch\.bfloat16.*autocast"):
        te.convert(model.bfloat16())
    assert [type(layer) for layer in model[:2]] == [nn.Embedding] * 2
    with torch.autocast("cpu"):
        assert te.convert(model.float())[1:](IDS).dtype is torch.bfloat16


def test_convert_warns_of_each_embedding_that_it_leaves_alone():
    normed = nn.utils.parametrizations.weight_norm(nn.Embedding(3, 2))
    model = nn.ModuleDict({"own": SummedByHand(3, 2), "normed": normed, "ours": te.Embedding(3, 2)})
    model["stock"] = nn.EmbeddingBag(3, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        te.convert(model)
    assert [str(warning.message).split("'")[1] for warning in caught] == ["own", "normed"]
    assert type(model["stock"]) is te.EmbeddingBag
