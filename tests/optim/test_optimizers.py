import copy
import inspect
import io
import pickle

import pytest
import torch
from google.protobuf import text_format
from support import Twins, assert_close, assert_same_bits, host
from torch import nn

import torchtpuemb as te
from torchtpuemb.optim._generated import CLASSES

by_class = pytest.mark.parametrize("kind", CLASSES.values(), ids=lambda kind: kind.__name__)


def proto(text):
    return text_format.Parse(text, te.proto.OptimizationParameters())


def parameter():
    return [nn.Parameter(torch.ones(2))]


def train(table, optimizer, steps, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        table(torch.randint(len(table.weight), (6,), generator=generator)).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_every_algorithm_of_the_proto_has_a_class_that_takes_its_fields():
    for field in te.proto.OptimizationParameters.DESCRIPTOR.oneofs_by_name["parameters"].fields:
        if field.name == "user_defined_program":
            continue
        kind = CLASSES[field.name]
        assert getattr(te.optim, kind.__name__) is kind
        assert issubclass(kind, torch.optim.Optimizer)
        others = {name for name in field.message_type.fields_by_name if not name.startswith("initial_")}
        others -= inspect.signature(kind).parameters.keys()
        assert others <= {"beta1", "beta2", "allow_zero_accumulator", "sign", "step_counter"}


def test_docstrings_claim_no_parity_where_tensorflow_has_no_public_kernel():
    hedged = {kind.__name__ for kind in CLASSES.values() if "our reading" in kind.__doc__}
    assert hedged == {"BoundedAdagrad", "OnlineYogi", "MdlAdagradLight", "FrequencyAwareAdagrad"}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda p: te.optim.SGD(p, 0.1), lambda p: torch.optim.SGD(p, 0.1)),
        (lambda p: te.optim.Adagrad(p), lambda p: torch.optim.Adagrad(p)),
        (lambda p: te.optim.Adam(p, 0.1, epsilon=0.01), lambda p: torch.optim.Adam(p, 0.1, eps=0.01)),
        (lambda p: te.optim.Adadelta(p), lambda p: torch.optim.Adadelta(p)),
        (
            lambda p: te.optim.Momentum(p, use_nesterov=True),
            lambda p: torch.optim.SGD(p, 0.01, 0.9, nesterov=True),
        ),
        (
            lambda p: te.optim.Adam(
                p, 0.1, weight_decay_factor=0.3, multiply_weight_decay_factor_by_learning_rate=True
            ),
            lambda p: torch.optim.AdamW(p, 0.1, weight_decay=0.3),
        ),
    ],
    ids=["sgd", "adagrad", "adam", "adadelta", "nesterov", "adamw"],
)
def test_dense_parameters_of_any_shape_train_as_in_torch(device, ours, theirs):
    start = [torch.randn(shape) for shape in [(), (0,), (7,), (130, 131), (2, 3, 4)]] + [torch.randn(5, 3).T]
    results = []
    for make, place in ((ours, device), (theirs, "cpu")):
        parameters = [nn.Parameter(value.clone().to(place)) for value in start]
        optimizer = make(parameters)
        for _ in range(4):
            sum((p - 10).square().sum() for p in parameters).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(parameters)
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_a_half_precision_parameter_has_float32_slots(device):
    weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16, device=device))
    optimizer = te.optim.Adagrad([weight], 0.5)
    (weight * 1e-6).sum().backward()
    optimizer.step()
    assert optimizer.slots(weight)["accumulators"].dtype == torch.float32
    assert_close(weight, torch.full((3,), 0.5))


def test_one_cycle_schedules_adams_betas():
    results = []
    for family in (te.optim, torch.optim):
        (weight,) = parameters = parameter()
        optimizer = family.Adam(parameters)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=10)
        for _ in range(9):
            weight.sin().sum().backward()
            optimizer.step(), scheduler.step()
        results.append(weight)
    assert_close(*results)


@pytest.mark.parametrize("dim", [1, 5, 16, 40, 200])
def test_row_wise_adagrad_keeps_one_accumulator_for_each_row(device, dim):
    table = te.Embedding(9, dim, device=device)
    dense = nn.Parameter(table.weight.detach().clone())
    expected, sums = host(table.weight), torch.zeros(9, 1)
    optimizer = te.optim.RowWiseAdagrad([table.weight, dense], 0.1)
    for _ in range(3):
        ids, upstream = torch.randint(9, (12,)), torch.randn(12, dim)
        gradient = torch.zeros(9, dim).index_add(0, ids, upstream)
        table(ids).backward(upstream.to(device))
        dense.grad = gradient.to(device)
        optimizer.step(), optimizer.zero_grad()
        sums += gradient.square().mean(1, keepdim=True)
        expected -= 0.1 * gradient / (sums.sqrt() + 1e-10)
    for trained in (table.weight, dense):
        assert_close(trained, expected)
        assert_close(optimizer.slots(trained)["accumulators"], sums)


@pytest.mark.parametrize("kind", [te.optim.Ftrl, te.optim.OnlineYogi])
def test_a_rule_that_divides_by_the_rate_changes_nothing_at_zero(device, kind):
    table = te.Embedding(5, 3, device=device)
    optimizer = kind(table.parameters(), 0.0, weight_decay_factor=0.1)
    states = [table.weight, *optimizer.slots(table.weight).values()]
    before = [host(state) for state in states]
    train(table, optimizer, 2)
    for state, old in zip(states, before, strict=True):
        assert_same_bits(state, old)


def test_ftrl_with_a_zero_accumulator_and_gradient_gives_zero_and_not_nan(device):
    table = te.Embedding(2, 3, device=device)
    optimizer = te.optim.Ftrl(table.parameters(), initial_accumulator_value=0.0)
    (table(torch.tensor([0])) * 0).sum().backward()
    optimizer.step()
    assert_same_bits(table.weight[0], torch.zeros(3))


def test_yogi_with_the_legacy_tanh(device):
    weight = nn.Parameter(torch.zeros(2, device=device))
    optimizer = te.optim.from_proto(
        [weight], proto("online_yogi { beta2: 0.5 tanh {} initial_v: 0.25 } learning_rate { constant: 1 }")
    )
    gradient = torch.tensor([0.4, 0.6])
    weight.grad = gradient.to(device)
    optimizer.step()
    assert_close(
        optimizer.slots(weight)["vs"], 0.25 + 0.5 * torch.tanh(10 * (gradient**2 - 0.25)) * gradient**2
    )


@by_class
def test_a_saved_state_resumes_to_the_same_bits(kind, device):
    table = te.Embedding(7, 3, device=device)
    optimizer = kind(table.parameters())
    train(table, optimizer, 2)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    resumed = copy.deepcopy(table)
    resumed_optimizer = kind(resumed.parameters(), lr=123.0)
    resumed_optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(table, optimizer, 2, seed=2), train(resumed, resumed_optimizer, 2, seed=2)
    assert_same_bits(resumed.weight, table.weight)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))], ids=["deepcopy", "pickle"]
)
def test_a_model_and_its_optimizer_can_be_copied_together(clone, device):
    table = te.Embedding(7, 3, device=device)
    optimizer = te.optim.for_model(table, tables=te.optim.Adam)
    train(table, optimizer, 2)
    twin, twin_optimizer = clone((table, optimizer))
    train(table, optimizer, 2, seed=2), train(twin, twin_optimizer, 2, seed=2)
    assert_same_bits(twin.weight, table.weight)


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    table = te.Embedding(7, 3)
    optimizer = te.optim.Adagrad(table.parameters(), 0.5)
    train(table, optimizer, 1)
    before = host(optimizer.slots(table.weight)["accumulators"])
    for rows, kind, message in (
        (8, te.optim.Adagrad, r"needs the slots .*\(7, 3\)"),
        (7, te.optim.Ftrl, "of ftrl"),
    ):
        other = te.Embedding(rows, 3)
        other_optimizer = kind(other.parameters())
        train(other, other_optimizer, 1)
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(other_optimizer.state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert_same_bits(optimizer.slots(table.weight)["accumulators"], before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: te.optim.SGD(p, -1), "lr must be at least 0, not -1"),
        (lambda p: te.optim.SGD(p, float("nan")), "lr must be"),
        (lambda p: te.optim.Adam(p, betas=(0.9, 1.0)), r"betas must be two numbers in \[0, 1\)"),
        (lambda p: te.optim.Adam([{"params": p, "epsilon": 0.0}]), "epsilon must be greater than 0"),
        (lambda p: te.optim.Adam([{"params": p, "weight_decay": 0.1}]), "no setting 'weight_decay'"),
        (lambda p: te.optim.Ftrl(p, lr_power=0.5), "lr_power must be at most 0"),
        (lambda p: te.optim.Adagrad(p, eps=0), "initial_accumulator_value or eps must be greater than 0"),
        (lambda p: te.optim.SGD(p, clipping_limits=(1, -1)), "clipping_limits must be"),
        (lambda p: te.optim.SGD(p, simulated_quantization=(0, 1, 1)), "2 buckets or more"),
        (lambda p: te.optim.MdlAdagradLight(p, weight_decay_factor=0.1), "would have no effect"),
        (
            lambda p: te.optim.Lion(p, use_non_lazy_lion=True, gradient_accumulation_status="DISABLED"),
            "need .*ENABLED",
        ),
        (lambda p: te.optim.from_proto(p, proto("learning_rate { constant: 1 }")), "algorithm is missing"),
        (lambda p: te.optim.from_proto(p, proto("adagrad {}")), "learning_rate is missing"),
        (lambda p: te.optim.from_proto(p, proto("adagrad {} learning_rate { dynamic {} }")), "needs lr="),
        (
            lambda p: te.optim.from_proto(p, proto("adagrad {} learning_rate { constant: 1 }"), lr=1),
            "lr= is for",
        ),
        (lambda p: te.optim.from_proto(p, proto("user_defined_program {}")), "te.optim.rule"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(parameter())


def test_to_proto_names_what_a_proto_cannot_hold():
    with pytest.raises(ValueError, match=r"eps=1e-10.*initial_accumulator_value=0\.0"):
        te.optim.Adagrad(parameter()).to_proto()
    with pytest.raises(ValueError, match="bias_correction=True"):
        te.optim.Adam(parameter()).to_proto()
    with pytest.raises(ValueError, match="no algorithm for the rule 'row_wise_adagrad'"):
        te.optim.RowWiseAdagrad(parameter()).to_proto()
    optimizer = te.optim.Lion(
        parameter(), 0.5, betas=(0.5, 0.75), clipping_limits=(0, None), simulated_quantization=(-1, 1, 4)
    )
    assert optimizer.to_proto() == proto(
        """lion { beta1: 0.5 beta2: 0.75 } learning_rate { constant: 0.5 } clipping_limits { lower {} }
        simulated_quantization { enabled: true num_buckets: 4
        clipping_limits { lower { value: -1 } upper { value: 1 } } }"""
    )


def test_hints_tags_and_legacy_fields_come_back():
    message = proto(
        """ftrl { lr_power: -0.5 initial_accum: 0.5 allow_zero_accumulator: true }
        learning_rate { dynamic { tag: 3 } }
        low_dimensional_packing_status: ENABLED hot_id_replication_configuration { status: MIGRATION_ONLY }"""
    )
    (weight,) = parameters = parameter()
    optimizer = te.optim.from_proto(parameters, message, lr=0.1)
    assert optimizer.to_proto() == message
    assert optimizer.slots(weight)["accumulators"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("algorithm", "starts"),
    [
        ("adagrad {}", {"accumulators": 0.1}),
        ("adagrad_momentum { exponent: 2 epsilon: 1 }", {"accumulators": 0, "momenta": 0}),
        ("rms_prop {}", {"ms": 0, "mom": 0}),
        ("centered_rms_prop {}", {"ms": 1, "mom": 0, "mg": 0}),
        ("ftrl {}", {"accumulators": 0.1, "linears": 0}),
        ("proximal_yogi { epsilon: 1 }", {"v": 1e-6, "m": 0}),
        ("online_yogi {}", {"vs": 0.1, "linears": 0}),
        ("mdl_adagrad_light {}", {"accumulators": 0.1, "weights": 1, "benefits": 0}),
        (
            "frequency_aware_adagrad { initial_accumulator_value: 3 max_lr_multiplier: 1 }",
            {"accumulators": 3, "counters": 0},
        ),
    ],
)
def test_slots_start_as_in_tensorflow(algorithm, starts, device):
    table = te.Embedding.from_pretrained(torch.ones(3, 2), device=device)
    optimizer = te.optim.from_proto(table.parameters(), proto(f"{algorithm} learning_rate {{ constant: 1 }}"))
    assert {name: slot[2, 1].item() for name, slot in optimizer.slots(table.weight).items()} == pytest.approx(
        starts
    )
    described = [(variable.name, variable.WhichOneof("usage")) for variable in optimizer.state_variables()]
    assert described == [
        *((name, "user_defined") for name in ["parameters", *starts]),
        ("gradient_accumulators", "fill_with_constant"),
    ]


def test_without_accumulation_each_lookup_updates_in_turn_across_features_and_calls(device):
    embeddings = te.EmbeddingCollection(
        [te.Table("t", 4, 1, "sum")], [te.Feature("x", "t"), te.Feature("y", "t")], device=device
    )
    weight = embeddings.tables["t"].weight
    expected, momenta = host(weight)[:, 0].tolist(), [0.0] * 4
    optimizer = te.optim.Momentum([weight], 0.1, momentum=0.5, gradient_accumulation_status="DISABLED")
    for _ in range(2):
        ids, upstream = {"x": torch.randint(4, (5, 2)), "y": torch.randint(4, (5, 1))}, torch.randn(5, 2)
        embeddings(ids).concat().backward(2 * upstream.to(device))
        for column, bags in enumerate(ids.values()):
            for bag, gradient in zip(bags.tolist(), upstream[:, column].tolist(), strict=True):
                for row in bag:
                    momenta[row] = 0.5 * momenta[row] + gradient
                    expected[row] -= 0.1 * momenta[row]
    weight.grad.div_(2)
    optimizer.step()
    assert_close(weight[:, 0], torch.tensor(expected))


def test_quantization_given_to_the_optimizer_acts_on_lookups_and_passes_the_gradient(device):
    table = te.Embedding.from_pretrained(torch.tensor([[0.25, 0.2, 9.0]]), freeze=False, device=device)
    optimizer = te.optim.SGD(table.parameters(), 1.0, simulated_quantization=(0.0, 1.0, 3))
    out = table(torch.tensor([0]))
    out.sum().backward()
    optimizer.step()
    assert out.tolist() == [[0.5, 0.0, 1.0]]
    assert_close(table.weight, torch.tensor([[-0.75, -0.8, 8.0]]))


def test_a_frequency_estimator_counts_training_lookups_without_a_gradient(device):
    estimator = proto(
        "frequency_estimator { tau: 0.5 max_delta: 10 outlier_threshold: 9 } learning_rate { dynamic {} }"
    )
    embeddings = te.EmbeddingCollection([te.Table("gaps", 4, 1, optimizer=estimator)], device=device)
    optimizer = te.optim.for_model(embeddings)
    for ids in ([0, 0, 1], [], [0]):
        with torch.no_grad():
            embeddings.train()({"gaps": torch.tensor(ids, dtype=torch.int64)})
        embeddings.eval()({"gaps": torch.tensor([3])})
        optimizer.zero_grad()
        optimizer.step()
    assert embeddings.tables["gaps"].weight[:, 0].tolist() == [((10 + 1) / 2 + 2) / 2, (10 + 1) / 2, 10, 10]


def test_a_sparse_gradient_updates_only_its_rows():
    theirs = nn.EmbeddingBag(9, 3, sparse=True)
    ours = te.convert(copy.deepcopy(theirs))
    reference = te.EmbeddingBag.from_pretrained(host(theirs.weight), freeze=False)
    for bag in (theirs, ours, reference):
        optimizer = te.optim.Momentum(bag.parameters(), weight_decay_factor=0.1)
        for ids in ([[1, 1, 2]], [[2, 5, 5]]):
            optimizer.zero_grad()
            bag(torch.tensor(ids)).sum().backward()
            optimizer.step()
    assert ours.weight.grad.is_sparse
    assert_close(theirs.weight, reference.weight), assert_close(ours.weight, reference.weight)


@pytest.mark.parametrize(
    "change", [lambda data: data[:3].clone(), lambda data: data.double()], ids=["rows", "type"]
)
def test_a_table_that_was_swapped_under_its_slots_is_refused(change):
    table = te.Embedding(9, 2)
    optimizer = te.optim.Adagrad(table.parameters())
    table(torch.tensor([8])).sum().backward()
    table.weight.data = change(table.weight.data)
    with pytest.raises(RuntimeError, match="no longer has the shape"):
        optimizer.step()


@pytest.mark.xla
@pytest.mark.parametrize("family", [te.optim, torch.optim], ids=["ours", "torch"])
def test_an_optimizer_that_holds_a_table_from_before_a_move_says_so(family):
    table = te.Embedding(9, 2)
    optimizer = family.SGD(table.parameters())
    table.to(te.xla_device())(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="moved after this optimizer was built"):
        optimizer.step()


def declared_model(device):
    ftrl = proto("ftrl { lr_power: -0.5 l1: 0.01 } learning_rate { dynamic {} }")
    tables = [
        te.Table("wide", 9, 2, optimizer=ftrl, initial_slots={"accumulators": 0.5}),
        te.Table("deep", 9, 2),
    ]
    return nn.ModuleDict(
        {"embeddings": te.EmbeddingCollection(tables, device=device), "head": nn.Linear(4, 1).to(device)}
    )


def for_model(model):
    return te.optim.for_model(
        model, dense=lambda p: torch.optim.AdamW(p, 0.01), tables=te.optim.Adagrad, lr={0: 0.2}
    )


def test_for_model_is_its_optimizers_side_by_side(device):
    one = declared_model(device)
    three = copy.deepcopy(one)
    wide, deep = (table.weight for table in three.embeddings.tables.values())
    separate = [
        torch.optim.AdamW(three.head.parameters(), 0.01),
        te.optim.Adagrad([deep]),
        te.optim.Ftrl([wide], 0.2, l1=0.01, initial_accumulator_value=0.5),
    ]
    combined = for_model(one)
    for number in range(4):
        if number == 2:
            state, combined = copy.deepcopy(combined.state_dict()), for_model(one)
            combined.load_state_dict(state)
        batch = {"wide": torch.randint(9, (5,)), "deep": torch.randint(9, (5, 2))}
        for model, optimizers in ((one, [combined]), (three, separate)):
            model.head(model.embeddings(batch).concat()).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step(), optimizer.zero_grad()
                for group in optimizer.param_groups:
                    group["lr"] /= 2
    for actual, expected in zip(one.parameters(), three.parameters(), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("left_out", "message"),
    [
        ("dense", "'head.weight'; give dense="),
        ("tables", "'embeddings.tables.deep.weight'; give tables="),
        ("lr", r"tags \[0\]"),
    ],
)
def test_for_model_leaves_nothing_untrained(left_out, message):
    arguments = {"dense": te.optim.SGD, "tables": te.optim.SGD, "lr": {0: 0.1}}
    del arguments[left_out]
    with pytest.raises(ValueError, match=message):
        te.optim.for_model(declared_model("cpu"), **arguments)


@pytest.mark.parametrize(
    ("kind", "message"), [(te.optim.Adagrad, "has adagrad"), (te.optim.Ftrl, r"l1=0\.0 ")]
)
def test_a_table_declared_with_another_proto_is_refused(kind, message):
    model = declared_model("cpu")
    with pytest.raises(ValueError, match=f"table 'wide' was declared .*{message}"):
        kind(model.parameters())


def test_non_lazy_adam_on_stacked_tables_is_torchs_adam(device):
    twins = Twins(device)
    optimizers = te.optim.Adam(twins.weights, 0.1, use_non_lazy_adam=True), torch.optim.Adam(twins.plain, 0.1)
    for _ in range(3):
        twins.backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    twins.assert_same_weights()


@pytest.mark.parametrize("subclassed", [False, True])
def test_step_hooks_run_once(subclassed):
    class Logged(te.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    optimizer, calls = (Logged if subclassed else te.optim.SGD)(parameter()), []
    optimizer.step()
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.step()
    assert calls == ["before", "after"]


def test_the_profiler_sees_the_step():
    with torch.autograd.profiler.profile() as profile:
        te.optim.SGD(parameter()).step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.function_events]
