"""Our messages against the field tables of TensorFlow's own descriptors."""

import json
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

from torchtpuemb import proto

SCHEMA = json.loads((Path(__file__).parents[1] / "golden/protos/schema.json").read_text())
MESSAGES = [(release, name) for release in SCHEMA for name in SCHEMA[release]]
Field = descriptor_pb2.FieldDescriptorProto

# Differences that no binary can show.
SAME_ON_THE_WIRE = {"tensorflow.tpu.DynamicLearningRate": "torchtpuemb.OptimizerDynamicInput"}
SAME_ON_THE_WIRE["xla.HloModuleProto"] = "bytes"


def our_name(name):
    return SAME_ON_THE_WIRE.get(name, name.replace("tensorflow.tpu.", "torchtpuemb."))


def our_message(name):
    message = descriptor_pb2.DescriptorProto()
    descriptor_pool.Default().FindMessageTypeByName(our_name(name)).CopyToProto(message)
    return message


def describe(field, message):
    in_oneof = field.HasField("oneof_index") and not field.proto3_optional
    return {
        "name": field.name,
        "number": field.number,
        "repeated": field.label == Field.LABEL_REPEATED,
        "type": field.type_name.lstrip(".") or Field.Type.Name(field.type).removeprefix("TYPE_").lower(),
        "oneof": message.oneof_decl[field.oneof_index].name if in_oneof else None,
    }


@pytest.mark.parametrize(("release", "name"), MESSAGES)
def test_every_field_and_enum_of_tensorflow_is_ours_too(release, name):
    theirs, ours = SCHEMA[release][name], our_message(name)
    fields = {field.number: describe(field, ours) for field in ours.field}
    for field in theirs["fields"]:
        widened = field["name"] == "vocabulary_size"  # int32 in old releases, with the same encoding.
        assert fields[field["number"]] == {**field, "type": "int64" if widened else our_name(field["type"])}
    enums = {enum.name: {value.name: value.number for value in enum.value} for enum in ours.enum_type}
    for enum, values in theirs["enums"].items():
        assert values.items() <= enums[enum].items()


@pytest.mark.parametrize("name", SCHEMA["2.21"])
def test_our_other_fields_are_ones_that_tensorflow_removed(name):
    current = SCHEMA["2.21"][name]
    known = {field["number"] for field in current["fields"]} | set(current["reserved_numbers"])
    known |= {field["number"] for field in SCHEMA["1.15"].get(name, {"fields": []})["fields"]}
    if name.endswith("HotIdReplicationConfiguration"):
        known |= {2, 3, 4}  # Only in 1.14.
    fields = our_message(name).field
    assert {field.number for field in fields} <= known
    assert set(current["reserved_names"]) <= {field.name for field in fields}


@pytest.mark.parametrize("name", sorted({name.split(".")[2] for _, name in MESSAGES}))
def test_every_message_is_exported_by_name(name):
    assert name in proto.__all__
    assert getattr(proto, name).DESCRIPTOR.full_name == our_name(f"tensorflow.tpu.{name}")


def test_cmd_has_the_bytes_that_h2o_writes():
    wire = bytes.fromhex("08 01 a8 06 02 a8 06 03 bd 06 00 00 00 3f 82 19 01 70")
    command = proto.Cmd(type=proto.Cmd.Train, input_shape=[2, 3], learning_rate=0.5, path="p")
    assert command.SerializeToString() == wire
    assert proto.Cmd.FromString(bytes.fromhex("aa 06 02 02 03")).input_shape == [2, 3]
    assert proto.Cmd(type=proto.Cmd.Create).SerializeToString() == b""


def test_initializers_are_numbered_as_in_nom():
    names = """Constant Zeros Ones RandomNormal TruncatedNormal RandomUniform Orthogonal Identity
        GlorotNormal GlorotUniform HeNormal HeUniform LecunNormal LecunUniform"""
    kinds = proto.Initializer.DESCRIPTOR.oneofs_by_name["kind"].fields
    assert {kind.number: kind.message_type.name for kind in kinds} == dict(enumerate(names.split(), 1))


def test_an_initializer_argument_of_zero_differs_from_none():
    wire = proto.Initializer(random_uniform={"minval": 0.0}).SerializeToString()
    uniform = proto.Initializer.FromString(wire).random_uniform
    assert uniform.HasField("minval")
    assert not uniform.HasField("maxval")
