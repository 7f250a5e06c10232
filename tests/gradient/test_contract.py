"""A table's gradient behaves as a dense layer's does, without becoming dense."""

import copy
import math

import pytest
import torch
from support import Twins, assert_close, assert_same_bits, host, random_bags
from torch import nn
from torch.nn.utils import clip_grad
from torch.utils.checkpoint import checkpoint

import torchtpuemb as te


def adagrads(twins, lr=0.1):
    return te.optim.Adagrad(twins.weights, lr), torch.optim.Adagrad(twins.plain, lr)


def step(*optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def test_nothing_moves_before_step(device):
    twins = Twins(device)
    adagrads(twins)
    twins.backward()
    for ours, plain in zip(twins.weights, twins.plain, strict=True):
        assert_same_bits(ours, plain)


@pytest.mark.parametrize("micro_batches", [4, 20])
def test_micro_batches_equal_one_large_batch(device, micro_batches):
    small = te.EmbeddingBag(50, 5, device=device)
    large = copy.deepcopy(small)
    ids = torch.randint(50, (micro_batches * 6, 3))
    for bag, batches in ((small, ids.split(6)), (large, [ids])):
        optimizer = te.optim.Adam(bag.parameters(), 0.1)
        for batch in batches:
            bag(batch).square().sum().backward()
        optimizer.step()
    assert_close(small.weight, large.weight)


def test_accumulating_over_subsets_of_the_features_gives_one_update(device):
    twins = Twins(device)
    optimizers = adagrads(twins)
    twins.backward()
    twins.ours({"b": torch.tensor([1, 1, 4])})["b"].sum().backward()
    twins.plain[1][torch.tensor([1, 1, 4])].sum().backward()
    twins.backward()
    twins.assert_sparse()
    step(*optimizers)
    twins.assert_same_weights()


def test_a_table_used_twice_and_two_losses_give_one_update(device):
    twins = Twins(device)
    optimizers = adagrads(twins)
    for first, second in zip(twins.losses(twins.batch()), twins.losses(twins.batch()), strict=True):
        (first + second).backward(retain_graph=True)
        (2 * first).backward()
    twins.assert_sparse()
    step(*optimizers)
    twins.assert_same_weights()


def test_two_modules_can_share_a_table(device):
    twins = Twins(device)
    lone = te.Embedding(11, 4, device=device)
    lone.weight = twins.weights[1]
    optimizers = adagrads(twins)
    ours, plain = twins.losses(twins.batch())
    (ours + lone(torch.tensor([3, 9])).sum()).backward()
    (plain + twins.plain[1][[3, 9]].sum()).backward()
    twins.assert_sparse()
    step(*optimizers)
    twins.assert_same_weights()


@pytest.mark.parametrize("order", ["together", "lookup first", "dense first"])
def test_tied_output_weights_train(device, order):
    twins = Twins(device)
    optimizers = adagrads(twins)
    for loss, weights in zip(twins.losses(twins.batch()), (twins.weights, twins.plain), strict=True):
        dense = sum(
            nn.functional.linear(torch.ones(2, w.shape[1], device=w.device), w).sin().sum() for w in weights
        )
        for part in {"together": [loss + dense], "lookup first": [loss, dense], "dense first": [dense, loss]}[
            order
        ]:
            part.backward()
    step(*optimizers)
    twins.assert_same_weights()


def test_changing_the_inputs_after_the_lookup_changes_nothing(device):
    twins = Twins(device)
    optimizers, batch = adagrads(twins), twins.batch()
    ours, plain = twins.losses(batch)
    plain.backward()
    for bags in batch.values():
        bags.values.zero_(), bags.offsets.zero_()
    batch["c"].weights.zero_()
    ours.backward()
    step(*optimizers)
    twins.assert_same_weights()


def test_two_tables_of_one_collection_can_be_tied(device):
    embeddings = te.EmbeddingCollection([te.Table(name, 4, 1) for name in "ab"], device=device)
    weight = embeddings.tables["b"].weight = embeddings.tables["a"].weight
    before = host(weight)
    embeddings({"a": [1], "b": [3]}).concat().sum().backward()
    te.optim.SGD(embeddings.parameters(), 1.0).step()
    assert_close(before - host(weight), torch.tensor([[0.0], [1], [0], [1]]))


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("on", ["model", "optimizer"])
def test_zero_grad_clears_the_gradient(device, on, set_to_none):
    twins = Twins(device)
    ours, plain = adagrads(twins)
    twins.backward()
    (twins.ours if on == "model" else ours).zero_grad(set_to_none=set_to_none)
    plain.zero_grad()
    ours.step()
    twins.assert_same_weights()
    twins.backward()
    twins.assert_sparse()
    step(ours, plain)
    twins.assert_same_weights()


# torch_xla replaces the one in nn.utils with its own.
@pytest.mark.parametrize("module", [clip_grad, nn.utils], ids=["torch", "nn.utils"])
@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_clipping_by_norm_sums_repeats_first(device, module, order):
    twins = Twins(device)
    optimizers = adagrads(twins)
    twins.backward(), twins.backward()
    assert_close(
        module.clip_grad_norm_(twins.weights, 0.5, order), clip_grad.clip_grad_norm_(twins.plain, 0.5, order)
    )
    twins.assert_sparse()
    twins.assert_same_gradients()
    step(*optimizers)
    twins.assert_same_weights()


def test_clipping_with_foreach_stays_sparse():
    twins = Twins("cpu")
    twins.backward()
    for weights in (twins.weights, twins.plain):
        clip_grad.clip_grad_norm_(weights, 5.0, foreach=True)
        clip_grad.clip_grad_value_(weights, 0.3, foreach=True)
    twins.assert_sparse()
    twins.assert_same_gradients()


def test_clipping_by_value_sums_repeats_first(device):
    twins = Twins(device)
    twins.backward(), twins.backward()
    nn.utils.clip_grad_value_(twins.weights, 1.5), nn.utils.clip_grad_value_(twins.plain, 1.5)
    twins.assert_sparse()
    twins.assert_same_gradients()


def test_one_table_of_a_stack_is_scaled_alone(device):
    twins = Twins(device)
    optimizers = te.optim.SGD(twins.weights, 0.1), torch.optim.SGD(twins.plain, 0.1)
    twins.backward()
    for weights in (twins.weights, twins.plain):
        factor = torch.tensor(3.0).to(weights[0].device)
        weights[0].grad.mul_(factor)
        weights[1].grad.mul_(factor.add_(1))
        weights[2].grad /= 2
    twins.assert_sparse()
    step(*optimizers)
    twins.assert_same_weights()


SPARSE_READS = {
    "norm": lambda g: g.norm(),
    "norm of data": lambda g: g.data.norm(3),
    "after a cast to itself": lambda g: torch.linalg.norm(g.float().to(g.device)),
    "largest": lambda g: g.abs().max(),
    "sum of squares": lambda g: (g**2).sum(),
    "finite": lambda g: torch.isfinite(g).all(),
    "not finite": lambda g: torch.isfinite(g * math.inf).all(),
    "nan": lambda g: g.isnan().any(),
    "inf": lambda g: (g * 1e30 * 1e30).isinf().any(),
    "difference": lambda g: torch.add(2 * g, g.clone(), alpha=-0.5).norm(),
}


@pytest.mark.parametrize("read", SPARSE_READS.values(), ids=SPARSE_READS)
def test_common_measurements_need_no_dense_gradient(device, read, monkeypatch):
    twins = Twins(device)
    twins.backward()
    monkeypatch.setattr(te.RowGradient, "read", lambda self: pytest.fail("made dense"))
    for ours, plain in zip(twins.weights, twins.plain, strict=True):
        assert_close(read(ours.grad), read(plain.grad))


def test_any_other_operation_acts_on_the_dense_value(device):
    twins = Twins(device)
    optimizers = te.optim.SGD(twins.weights, 0.1), torch.optim.SGD(twins.plain, 0.1)
    twins.backward()
    for weights in (twins.weights, twins.plain):
        weights[0].grad[2] = 7
        weights[1].grad[:5].add_(1)
        weights[2].grad.data = weights[2].grad.data + 1
    twins.backward()
    twins.assert_same_gradients()
    assert twins.weights[0].grad.tolist()[2] == pytest.approx(twins.plain[0].grad[2].tolist())
    step(*optimizers)
    twins.assert_same_weights()


def test_reading_the_dense_gradient_does_not_change_which_rows_are_touched(device):
    table = te.Embedding(5, 2, device=device)
    before, optimizer = host(table.weight), te.optim.Ftrl(table.parameters(), l1=1e6)
    (table(torch.tensor([1, 3])) * torch.tensor([[1.0], [0.0]], device=device)).sum().backward()
    assert table.weight.grad.mean().item() == pytest.approx(0.2)
    optimizer.step()
    assert_same_bits(table.weight, before.index_fill(0, torch.tensor([1, 3]), 0))


def test_loss_scaling_is_undone_and_an_overflow_skips_the_step(device):
    twins = Twins(device)
    dense = nn.Parameter(torch.ones(2, device=device))
    ours, plain = te.optim.Adagrad([*twins.weights, dense], 0.1), torch.optim.Adagrad(twins.plain, 0.1)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024.0)

    def scaled_step(loss):
        scaler.scale(loss + dense.sum()).backward()
        scaler.step(ours)
        scaler.update()
        twins.assert_sparse()
        ours.zero_grad()

    our_loss, plain_loss = twins.losses(twins.batch())
    scaled_step(our_loss)
    plain_loss.backward(), plain.step()
    twins.assert_same_weights()
    assert_close(ours.slots(twins.weights[0])["accumulators"], plain.state[twins.plain[0]]["sum"])

    states = [dense, *twins.weights, *(ours.slots(weight)["accumulators"] for weight in twins.weights)]
    before = [host(state) for state in states]
    scaled_step(twins.ours(twins.batch())["b"].sum() * 1e38)
    assert scaler.get_scale() == 512
    for state, old in zip(states, before, strict=True):
        assert_same_bits(state, old)


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.embeddings = Twins(device).ours
        self.bag = te.EmbeddingBag(30, 11, device=device)
        self.head = nn.Linear(11, 1).to(device)

    def forward(self, batch, ids):
        out = self.embeddings(batch)
        return self.head((out.concat() + self.bag(ids)).tanh()) + out["a"].sum(1, keepdim=True)


def autocast(model, *inputs):
    with torch.autocast(model.head.weight.device.type, torch.bfloat16):
        return model(*inputs).float()


WRAPPERS = {
    "checkpointed": lambda model, *inputs: checkpoint(
        model, *inputs, use_reentrant=False, preserve_rng_state=False
    ),
    "compiled": lambda model, *inputs: torch.compile(model, backend="aot_eager")(*inputs),
    "autocast": autocast,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapping_the_model_gives_the_eager_result(device, wrapper):
    if device.type == "xla":  # torch's own wrappers do not know XLA
        from torch_xla.utils.checkpoint import checkpoint as xla_checkpoint

        on_xla = {
            "checkpointed": lambda model, *inputs: xla_checkpoint(
                lambda _: model(*inputs), torch.ones(1, device=device, requires_grad=True)
            ),
            "compiled": lambda model, *inputs: torch.compile(model, backend="openxla")(*inputs),
        }
    call = (WRAPPERS | on_xla if device.type == "xla" else WRAPPERS)[wrapper]
    eager = Model(device)
    wrapped = copy.deepcopy(eager)
    optimizers = [te.optim.SGD(model.parameters(), 0.05) for model in (eager, wrapped)]
    for _ in range(2):
        inputs = {name: random_bags(rows, 6) for name, rows in Twins.ROWS.items()}, torch.randint(30, (6, 2))
        eager(*inputs).sum().backward()
        call(wrapped, *inputs).sum().backward()
        assert type(wrapped.bag.weight.grad) is te.RowGradient
        step(*optimizers)
    for actual, expected in zip(wrapped.parameters(), eager.parameters(), strict=True):
        assert_close(actual, expected, atol=1e-2 if wrapper == "autocast" else 1e-5)


def test_inference_mode_gives_the_eager_result_and_training_goes_on(device):
    twins = Twins(device)
    optimizers, batch = adagrads(twins), twins.batch()
    with torch.inference_mode():
        assert_close(*twins.losses(batch))
    twins.backward(batch)
    step(*optimizers)
    twins.assert_same_weights()


def test_schedulers_act_from_the_next_step(device):
    twins = Twins(device)
    optimizers = adagrads(twins)
    schedulers = [torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 2) for optimizer in optimizers]
    for _ in range(4):
        twins.backward()
        step(*optimizers)
        for scheduler in schedulers:
            scheduler.step()
        twins.assert_same_weights()


def test_freezing_one_table_of_a_width_keeps_its_bits(device):
    twins = Twins(device)
    optimizers = adagrads(twins)
    twins.backward()
    step(*optimizers)
    frozen = host(twins.weights[0])
    twins.weights[0].requires_grad_(False), twins.plain[0].requires_grad_(False)
    for _ in range(2):
        twins.backward()
        assert twins.weights[0].grad is None
        step(*optimizers)
    assert_same_bits(twins.weights[0], frozen)
    twins.assert_same_weights()


def test_tables_of_one_width_can_have_their_own_optimizers_and_groups(device):
    twins = Twins(device)
    optimizers = []
    for family, (a, b, c) in ((te.optim, twins.weights), (torch.optim, twins.plain)):
        optimizers += [
            family.Adagrad([{"params": [c]}, {"params": [b], "lr": 0.3}], 0.1),
            family.SGD([a], 0.01),
        ]
    for _ in range(3):
        twins.backward()
        step(*optimizers)
    twins.assert_same_weights()
    assert optimizers[0].slots(twins.weights[1])["accumulators"].shape == (11, 4)


def test_the_second_table_of_a_stack_trains_alone(device):
    embeddings = te.EmbeddingCollection([te.Table("a", 5, 2), te.Table("b", 7, 2)], device=device)
    weight = embeddings.tables["b"].weight
    optimizer = te.optim.Adagrad([weight])
    embeddings({"b": torch.tensor([1])})["b"].sum().backward()
    optimizer.step()
    assert host(optimizer.slots(weight)["accumulators"])[:, 0].tolist() == [0, 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("foreach", [False, True])
def test_a_torch_optimizer_trains_a_table_as_it_trains_a_dense_one(device, foreach):
    twins = Twins(device)
    optimizers = [
        torch.optim.AdamW(weights, 0.1, foreach=foreach) for weights in (twins.weights, twins.plain)
    ]
    for _ in range(3):
        twins.backward(), twins.backward()
        step(*optimizers)
    twins.assert_same_weights()


def test_a_closure_is_evaluated_once_and_its_loss_returned(device):
    twins = Twins(device)
    ours, plain = adagrads(twins)
    batch = twins.batch()

    def closure(which):
        loss = twins.losses(batch)[which]
        loss.backward()
        return loss

    assert_close(ours.step(lambda: closure(0)), plain.step(lambda: closure(1)))
    twins.assert_same_weights()


def test_a_feature_that_the_loss_ignores_still_counts_as_touched(device):
    twins = Twins(device)
    optimizer = te.optim.SGD(twins.weights, 0.0, weight_decay_factor=0.5)
    twins.ours({"a": torch.tensor([0]), "c": torch.tensor([2])})["a"].sum().backward()
    optimizer.step()
    expected = twins.plain[2].detach()
    expected[2] /= 2
    assert_same_bits(twins.weights[2], expected)
    assert_same_bits(twins.weights[1], twins.plain[1])
