"""SavedModels and checkpoints of Keras, whose tables and slots are found through their object graphs."""

import numpy as np
import pytest
import torch
from support import GOLDEN, assert_same_bits
from tensorflow.test_bundle import allocating_at_most
from tensorflow.test_importing import write_bundle

import torchtpuemb as te
from torchtpuemb._paths import as_path
from torchtpuemb.cli import main
from torchtpuemb.proto.tensorflow_bundle_pb2 import TrackableObjectGraph
from torchtpuemb.tensorflow.bundle import Bundle

pytestmark = pytest.mark.filterwarnings("ignore:.* are not imported")

GRAPH, VALUE = "_CHECKPOINTABLE_OBJECT_GRAPH", "/.ATTRIBUTES/VARIABLE_VALUE"
TFRS, KERAS = GOLDEN / "tfrs", GOLDEN / "keras"
SAVED = ["after_fit/ckpt", "saved_model"]
STEPS = np.load(KERAS / "expected.npz")
OPTIMIZERS = [
    ("adagrad", te.optim.Adagrad, {}),
    ("adadelta", te.optim.Adadelta, {"epsilon": 1e-3}),
    ("adam", te.optim.Adam, {}),
    ("ftrl", te.optim.Ftrl, {}),
    ("ftrl", te.optim.Ftrl, {"multiply_linear_by_lr": True}),
    ("lion", te.optim.Lion, {}),
    ("momentum", te.optim.Momentum, {}),
    ("rms_prop", te.optim.RmsProp, {"epsilon": 1e-10}),
    ("centered", te.optim.CenteredRmsProp, {"momentum": 0.5, "epsilon": 1e-10}),
]


def recommender(device="cpu"):
    model = te.EmbeddingCollection([te.Table("user", 50, 8), te.Table("video", 30, 8)], device=device)
    return model, te.optim.Adagrad(model.parameters())


def assert_is_the_recommender(model, optimizer):
    states = te.retrieve_all(model, optimizer)
    for key, values in np.load(TFRS / "expected.npz").items():
        table, state = key.split("/")
        if optimizer or state == "parameters":
            assert_same_bits(states[table][state], torch.from_numpy(values))


def copied(folder, url):
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        as_path(f"{url}/{file.relative_to(folder)}").write_bytes(file.read_bytes())
    return url


@pytest.mark.parametrize("name", [*SAVED, "after_fit/ckpt.index"])
def test_a_recommender_imports_exactly_with_its_slots(name, device):
    model, optimizer = recommender(device=device)
    unused = te.checkpoint.import_tensorflow(TFRS / name, model, optimizer).unused
    assert_is_the_recommender(model, optimizer)
    assert len(unused) == 6 + 2 * (name == "saved_model")  # the head and its slots, two settings, a metric


@pytest.mark.parametrize(
    ("version", "name", "kind", "settings"),
    [
        (v, *case)
        for v in ("legacy", "keras_2", "keras_3")
        for case in OPTIMIZERS
        if f"{v}/{case[0]}" in STEPS
    ],
)
def test_the_next_step_is_the_one_that_keras_took(version, name, kind, settings):
    model = te.Embedding(3, 2)
    optimizer = kind(model.parameters(), lr=0.1, **settings)
    te.checkpoint.import_tensorflow(KERAS / version, model, optimizer, names={"": f"{name}_table"})
    before, after = torch.from_numpy(STEPS[f"{version}/{name}"])
    assert_same_bits(model.weight, before)
    model(torch.arange(3)).backward(torch.from_numpy(STEPS["gradient"]))
    optimizer.step()
    torch.testing.assert_close(model.weight.detach(), after, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("version", ["legacy", "keras_2", "keras_3"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("adamax", te.optim.Adam),
        ("centered", te.optim.Adam),
        ("adam", te.optim.Momentum),
        ("adagrad", te.optim.Ftrl),
    ],
)
def test_the_slots_of_another_optimizer_are_refused_whatever_their_names(version, name, kind):
    model = te.Embedding(3, 2)
    before = model.weight.detach().clone()
    with pytest.raises(ValueError, match="use the optimizer that it was trained with"):
        te.checkpoint.import_tensorflow(
            KERAS / version, model, kind(model.parameters()), names={"": f"{name}_table"}
        )
    assert_same_bits(model.weight, before)


@pytest.mark.parametrize(
    "where",
    [
        {"names": {"": "adam/layer_with_weights-0/embeddings"}},
        {"names": {"": "layer-1"}, "scope": "adam"},
        {"names": {"": "embeddings"}, "scope": "adam/"},
    ],
)
def test_a_table_is_named_by_any_path_and_a_given_step_wins(where):
    model = te.Embedding(3, 2)
    optimizer = te.optim.Adam(model.parameters())
    te.checkpoint.import_tensorflow(KERAS / "keras_2", model, optimizer, step=9, **where)
    assert_same_bits(model.weight, torch.from_numpy(STEPS["keras_2/adam"][0]))
    assert optimizer.state[model.weight]["step"] == 9


@pytest.mark.parametrize(
    ("name", "scope", "problem"),
    [
        ("embeddings", None, "choose one as the scope"),
        ("layer-1", None, "choose one as the scope"),
        ("adam_table", "ftrl", "has no table 'adam_table'"),
        ("adam_table", "absent", "has no scope 'absent'"),
    ],
)
def test_a_name_that_fits_several_tables_or_none_is_an_error(name, scope, problem):
    with pytest.raises(ValueError, match=problem):
        te.checkpoint.import_tensorflow(KERAS / "keras_2", te.Embedding(3, 2), names={"": name}, scope=scope)


@pytest.mark.parametrize("scope", ["", "model/layer-0", "a..b"])
@pytest.mark.parametrize(("table", "escaped"), [("type", "type"), ("a.b/c", "a..b.Sc"), ("a.S", "a..S")])
def test_without_a_graph_the_keys_tell_the_objects(tmp_path, scope, table, escaped):
    start, values = f"{scope}/" * bool(scope) + escaped, np.ones((2, 1), np.float32)
    variables = {start: values, f"{start}.Saccumulators": 2 * values, f"old/{escaped}": 3 * values}
    write_bundle(tmp_path / "ckpt", {key + VALUE: value for key, value in variables.items()})
    model = te.EmbeddingCollection([te.Table(table, 2, 1)])
    optimizer = te.optim.Adagrad(model.parameters())
    with pytest.raises(ValueError, match="'old'"):
        te.checkpoint.import_tensorflow(tmp_path / "ckpt", model, optimizer)
    keys = te.checkpoint.import_tensorflow(tmp_path / "ckpt", model, optimizer, scope=scope).keys
    assert keys == {table: {"parameters": start + VALUE, "accumulators": f"{start}.Saccumulators{VALUE}"}}


def test_the_object_that_has_every_table_is_chosen_and_steps_with_the_dense_optimizer(tmp_path):
    names = ["new/user", "new/video", "dense/user", "new/user.Smomenta", "new/user.Svelocities"]
    variables = {name + VALUE: np.full((2, 1), number, np.float32) for number, name in enumerate(names)}
    write_bundle(tmp_path / "ckpt", variables | {f"optimizer/iter{VALUE}": np.int64(12)})
    model = te.EmbeddingCollection([te.Table("user", 2, 1), te.Table("video", 2, 1)])
    user, video = model.parameters()
    optimizer = te.optim.Combined([te.optim.Adam([user]), te.optim.SGD([video])])
    assert te.checkpoint.import_tensorflow(tmp_path / "ckpt", model, optimizer).unused == [
        f"dense/user{VALUE}"
    ]
    assert optimizer.state[user]["step"] == 12


def rewritten(prefix, change, source=TFRS / "after_fit/ckpt"):
    """A checkpoint with what `change` makes of its variables and its graph."""
    bundle = Bundle(source)
    variables = {key: bundle.read(key) for key in bundle.variables if key != GRAPH}
    graph = bundle.read_message(GRAPH, TrackableObjectGraph)
    content = change(variables, graph)
    write_bundle(
        prefix, variables | {GRAPH: content if isinstance(content, bytes) else graph.SerializeToString()}
    )
    return prefix


def test_keras_3s_slots_are_found_although_a_subclassed_model_names_its_tables_alike(tmp_path):
    def rename(_, graph):
        for value in (value for node in graph.nodes for value in node.attributes):
            if value.full_name.endswith("/embeddings"):
                value.full_name = "model/embeddings"

    model, found = te.Embedding(3, 2), []
    for prefix in (KERAS / "keras_3", rewritten(tmp_path / "ckpt", rename, KERAS / "keras_3")):
        where = {"names": {"": "_embeddings"}, "scope": "adam"}
        found.append(
            te.checkpoint.import_tensorflow(prefix, model, te.optim.Adam(model.parameters()), **where)
        )
    assert found[0] == found[1]


def test_slots_that_keras_trained_win_over_the_embedding_objects_own(tmp_path):
    key = f"model/embedding/_tpu_embedding/user.Saccumulators{VALUE}"
    prefix = rewritten(tmp_path / "ckpt", lambda variables, _: variables.update({key: np.ones((50, 8), "f")}))
    model, optimizer = recommender()
    assert key in te.checkpoint.import_tensorflow(prefix, model, optimizer).unused
    assert_is_the_recommender(model, optimizer)


@pytest.mark.parametrize(
    "damage",
    [
        lambda _, graph: graph.SerializeToString()[:-3],
        lambda _, graph: b"",
        lambda _, graph: graph.nodes[1].children.add(node_id=-1),
        lambda _, graph: graph.nodes[2].slot_variables.add(slot_variable_node_id=999),
    ],
)
def test_a_damaged_graph_is_an_error(tmp_path, damage):
    with pytest.raises(ValueError, match=f"checkpoint {tmp_path}/ckpt: .*(object graph is damaged|{GRAPH})"):
        te.checkpoint.import_tensorflow(rewritten(tmp_path / "ckpt", damage), *recommender())


def test_keras_own_formats_are_refused_with_advice(tmp_path, capsys):
    (tmp_path / "model.keras").write_bytes(b"PK")
    assert main(["inspect", str(tmp_path / "model.keras")]) == 2
    assert "save it with tf.train.Checkpoint" in capsys.readouterr().err


@pytest.mark.parametrize("name", SAVED)
def test_inspect_and_convert_take_both_kinds_in_a_bucket(bucket, name, capsys):
    source, (model, _) = f"{copied(TFRS, bucket)}/{name}", recommender()
    assert main(["inspect", source, "--verify"]) == 0
    lines = [line.split()[:5] for line in capsys.readouterr().out.splitlines()]
    assert ["user", "50", "8", "float32", "accumulator"] in lines
    assert main(["convert", source, "--out", f"{bucket}/weights"]) == 2
    assert "--config for its optimizer, or else --weights-only" in capsys.readouterr().err
    assert main(["convert", source, "--out", f"{bucket}/weights", "--weights-only"]) == 0
    te.checkpoint.load(f"{bucket}/weights", model)
    assert_is_the_recommender(model, None)

    config, (model, _) = model.to_proto(batch_size=1), recommender()
    config.mode = config.TRAINING
    for table in config.table_descriptor:
        table.optimization_parameters.adagrad.SetInParent()
        table.optimization_parameters.learning_rate.constant = 0.1
    te.proto.write(f"{bucket}/tpu.pb", config)
    assert main(["convert", source, "--config", f"{bucket}/tpu.pb", "--out", f"{bucket}/all"]) == 0
    te.checkpoint.load(f"{bucket}/all", model, optimizer := te.optim.Adagrad(model.parameters()))
    assert_is_the_recommender(model, optimizer)


def test_inspect_names_an_embedding_as_its_layer_is_named(capsys):
    assert main(["inspect", str(KERAS / "keras_3")]) == 0
    lines = [line.split()[:6] for line in capsys.readouterr().out.splitlines()]
    assert ["adam_table", "3", "2", "float32", "momentum,", "velocity"] in lines


def test_a_table_in_a_bucket_is_read_in_blocks_and_a_lost_connection_changes_nothing(
    bucket, s3_server, tmp_path
):
    values = np.arange(1 << 20, dtype=np.float32).reshape(-1, 4)
    write_bundle(tmp_path / "ckpt", {f"t{VALUE}": values})
    bundle = Bundle(f"{copied(tmp_path, bucket)}/ckpt")
    s3_server.reset()
    with allocating_at_most(values.nbytes // 2):
        bundle.verify(f"t{VALUE}", block_bytes=1 << 18)
    assert s3_server.received < 1.02 * values.nbytes

    model = te.EmbeddingCollection([te.Table("t", *values.shape, initializer=te.init.Constant(0))])
    s3_server.reset()
    s3_server.cut_replies_at = values.nbytes // 2
    with pytest.raises(OSError, match=f"{bucket}/ckpt.data-00000-of-00001"):
        te.checkpoint.import_tensorflow(f"{bucket}/ckpt", model)
    assert not model.tables["t"].weight.any()
    s3_server.reset()
    te.checkpoint.import_tensorflow(f"{bucket}/ckpt", model)
    assert_same_bits(model.tables["t"].weight, torch.from_numpy(values))
    assert s3_server.sent < 10_000  # a dozen requests
