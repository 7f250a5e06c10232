import pytest
import torch
from google.protobuf import text_format
from support import GOLDEN

import torchtpuemb as te

Config = te.proto.TPUEmbeddingConfiguration
TABLE = 'table_descriptor {{ name: "{}" vocabulary_size: 9 dimension: 2 optimization_parameters {{ {} }} }}'
ADAGRAD = "adagrad {} learning_rate { constant: 0.5 }"


def config(features=""):
    return text_format.Parse(TABLE.format("t", ADAGRAD) + features, Config())


@pytest.mark.parametrize(
    "path", sorted((GOLDEN / "protos").glob("*_config_*.pb")), ids=lambda path: path.stem
)
def test_tensorflows_configs_build_train_and_come_back(path):
    message = te.proto.read(path, Config)
    sequences = {
        f.name or f"feature_{k}": True
        for k, f in enumerate(message.feature_descriptor)
        if len(f.input_shape) > 1
    }
    embeddings = te.EmbeddingCollection.from_proto(
        message, combiners="sum", sequences=sequences, device="meta"
    )
    assert [tuple(weight.shape) for weight in embeddings.parameters()] == [
        (t.vocabulary_size, t.dimension) for t in message.table_descriptor
    ]
    assert embeddings.to_proto() == message

    for table in message.table_descriptor:
        table.vocabulary_size = min(table.vocabulary_size, 100)  # one has five billion rows
    embeddings = te.EmbeddingCollection.from_proto(message, combiners="sum", sequences=sequences)
    rates = [table.optimization_parameters.learning_rate for table in message.table_descriptor]
    optimizer = te.optim.for_model(
        embeddings, lr={rate.dynamic.tag: 0.1 for rate in rates if rate.HasField("dynamic")}
    )
    before = [weight.detach().clone() for weight in embeddings.parameters()]
    out = embeddings({name: torch.zeros(8, dtype=torch.int64) for name in embeddings.features})
    sum(vectors.sum() for vectors in out.values()).backward()
    optimizer.step()
    for weight, old, rate in zip(embeddings.parameters(), before, rates, strict=True):
        assert torch.equal(weight[0], old[0]) == (rate.HasField("constant") and rate.constant == 0)


def test_what_the_proto_lacks_is_given_beside_it():
    features = """feature_descriptor { name: "s" input_shape: [4, 2] }
        feature_descriptor { name: "grid" input_shape: [4, 3] }"""
    embeddings = te.EmbeddingCollection.from_proto(
        config(features),
        combiners={"t": "sqrtn"},
        sequences={"s": True, "grid": False},
        initializers=te.init.Ones(),
        initial_slots={"t": {"accumulators": 3.0}},
    )
    out = embeddings({"s": torch.ones(4, 5, dtype=torch.int64), "grid": torch.ones(12, 4, dtype=torch.int64)})
    assert torch.equal(out["s"], torch.ones(4, 2, 2))
    assert torch.equal(out["grid"], torch.full((4, 3, 2), 2.0))
    assert (
        te.optim.for_model(embeddings).slots(embeddings.tables["t"].weight)["accumulators"].unique().item()
        == 3
    )


@pytest.mark.parametrize(
    ("features", "arguments", "message"),
    [
        (
            'feature_descriptor { name: "s" input_shape: [4, 2] }',
            {},
            r"feature 's': .*sequences=\{'s': True or False\}",
        ),
        ('feature_descriptor { name: "s" table_id: 1 input_shape: 4 }', {}, "feature 's': table_id is 1"),
        ('feature_descriptor { name: "s" }', {}, "feature 's': input_shape must have sizes"),
        ("", {"combiners": {}}, r"lacks the tables \['t'\]"),
        ("", {"initializers": {"u": te.init.Ones()}}, "initializers= names 'u'"),
        ("", {"initial_slots": {"t": {"momenta": 1.0}}}, "table 't': adagrad has no slot 'momenta'"),
    ],
)
def test_nothing_is_guessed(features, arguments, message):
    with pytest.raises(ValueError, match=message):
        te.EmbeddingCollection.from_proto(config(features), **{"combiners": "sum", **arguments})


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ("learning_rate { constant: 1 }", "optimization_parameters: the algorithm is missing"),
        ("adagrad {}", "optimization_parameters: learning_rate is missing"),
        (
            "adagrad {} learning_rate { dynamic { tag: 1 } }",
            r"learning_rate.dynamic.tag: .* without a gap, but they are \[1\]",
        ),
    ],
)
def test_an_incomplete_config_names_the_file_table_and_field(tmp_path, optimizer, message):
    path = tmp_path / "tpu.pbtxt"
    path.write_text(TABLE.format("fine", ADAGRAD) + TABLE.format("broken", optimizer))
    with pytest.raises(ValueError, match=f"tpu.pbtxt: .*table 'broken', {message}"):
        te.proto.read(path, Config)


def test_a_collection_describes_itself_as_a_config():
    optimizer = text_format.Parse(ADAGRAD, te.proto.OptimizationParameters())
    embeddings = te.EmbeddingCollection(
        [te.Table("t", 9, 2, optimizer=optimizer)], [te.Feature("s", "t", max_sequence_length=5)]
    )
    expected = config(
        'mode: TRAINING num_hosts: 1 num_tensor_cores: 1 feature_descriptor { name: "s" input_shape: [4, 5] }'
    )
    assert embeddings.to_proto(batch_size=4) == expected
