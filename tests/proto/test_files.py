"""Reading and writing, against files that TensorFlow 1.13 to 2.21 wrote."""

import json
import random
from pathlib import Path

import pytest
from google.protobuf import text_format

from torchtpuemb import proto

GOLDEN = Path(__file__).parents[1] / "golden/protos"
CASES = {case["name"]: case for case in json.loads((GOLDEN / "index.json").read_text())}
WITH_HLO = "tf2_21_user_defined_program"
SUFFIXES = [".pb", ".pbtxt", ".json"]
Config = proto.TPUEmbeddingConfiguration


def golden(name, suffix=".pb"):
    return proto.read(GOLDEN / f"{name}{suffix}", getattr(proto, CASES[name]["message"]))


def error_from(path, content, message_type=Config):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(ValueError) as caught:
        proto.read(path, message_type)
    assert str(path) in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", CASES)
def test_binary_is_written_back_byte_for_byte(name, tmp_path):
    proto.write(tmp_path / "copy.pb", golden(name))
    assert (tmp_path / "copy.pb").read_bytes() == (GOLDEN / f"{name}.pb").read_bytes()


@pytest.mark.parametrize("suffix", [".pbtxt", ".json"])
@pytest.mark.parametrize("name", sorted(CASES.keys() - {WITH_HLO}))
def test_text_and_json_say_what_the_binary_says(name, suffix):
    assert golden(name, suffix) == golden(name)


@pytest.mark.parametrize("name", [name for name in CASES if "binary_as_read_by_2_21" in CASES[name]])
def test_old_binary_holds_all_that_current_tensorflow_finds_in_it(name):
    def assert_within(part, whole):
        for field, value in part.ListFields():
            ours = getattr(whole, field.name)
            if hasattr(value, "ListFields"):
                assert whole.HasField(field.name)
                assert_within(value, ours)
            elif field.message_type:
                for pair in zip(value, ours, strict=True):
                    assert_within(*pair)
            else:
                assert value == ours

    message = golden(name)
    assert_within(text_format.Parse(CASES[name]["binary_as_read_by_2_21"], type(message)()), message)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_what_is_written_reads_back(suffix, tmp_path):
    for name in CASES:
        message = golden(name)
        proto.write(tmp_path / f"copy{suffix}", message)
        assert proto.read(str(tmp_path / f"copy{suffix}"), type(message)) == message


@pytest.mark.parametrize("suffix", [".pbtxt", ".json"])
def test_hlo_in_text_or_json_asks_for_the_binary(suffix):
    with pytest.raises(ValueError, match=r"user_defined_program is readable only in binary"):
        golden(WITH_HLO, suffix)


@pytest.mark.parametrize("suffix", [".pbtxt", ".json"])
def test_a_file_saved_on_windows_reads_the_same(suffix, tmp_path):
    clean = (GOLDEN / f"tf2_21_config_mixed{suffix}").read_bytes()
    path = tmp_path / f"CONFIG{suffix.upper()}"
    path.write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n"))
    assert proto.read(path, Config) == golden("tf2_21_config_mixed")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["vidéo 動画", "hot_id_optimizer_configuration", "a \"{#' b"])
def test_any_table_name_survives(name, suffix, tmp_path):
    proto.write(tmp_path / f"config{suffix}", Config(mode="INFERENCE", table_descriptor=[{"name": name}]))
    assert proto.read(tmp_path / f"config{suffix}", Config).table_descriptor[0].name == name


@pytest.mark.parametrize(
    ("second_table", "expected"),
    [
        ('name: "user" dimenson: 4', ["table 'user'", "dimenson", "line 3"]),
        ('name: "user" dimension: "wide"', ["table 'user'", "field dimension", "wide"]),
        ('name: "user" dimension: 4 dimension: 8', ["table 'user'", "dimension"]),
        ("dimension: 4.5", ["table 1", "field dimension", "4.5"]),
        (
            'name: "user" optimization_parameters { adam { beta1: high } }',
            ["table 'user'", "field optimization_parameters.adam.beta1", "high"],
        ),
        ('name: "user" optimization_parameters: { adam {} ftrl {} }', ["table 'user'", "adam", "ftrl"]),
    ],
)
def test_text_errors_name_the_table_and_field(second_table, expected, tmp_path):
    text = f'table_descriptor {{ name: "video" }}  # {{\ntable_descriptor {{\n{second_table}\n}}'
    error = error_from(tmp_path / "config.pbtxt", text)
    assert all(part in error for part in expected), error
    assert "video" not in error


def test_a_text_error_after_the_tables_blames_no_table(tmp_path):
    error = error_from(tmp_path / "config.pbtxt", 'table_descriptor { name: "video" } num_hosts: many')
    assert "field num_hosts" in error
    assert "video" not in error


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"dimenson": 4}, "dimenson"),
        ({"dimension": "wide"}, "dimension"),
        ({"optimizationParameters": {"adam": {"beta1": "high"}}}, "beta1"),
        ({"optimizationParameters": 3}, "optimizationParameters"),
    ],
)
def test_json_errors_name_the_table_and_field(fields, field, tmp_path):
    document = {"tableDescriptor": [{"name": "video"}, {**fields, "name": "user"}]}
    error = error_from(tmp_path / "config.json", json.dumps(document))
    assert "table 'user'" in error
    assert field in error


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("config.yaml", "", ".pbtxt"),
        ("config.json", "[]", "one object"),
        ("config.json", '{"numHosts": 1, "numHosts": 2}', "twice"),
        ("config.json", '{"numHosts": 1,\n}', "line"),
        ("config.json", '{"mode": 1e999}', "infinity"),
        ("config.json", r'{"\ud800": 1}', "surrogate"),
        ("config.json", r'{"mode": "\ud800"}', "surrogate"),
        ("config.json", "[" * 100_000, "nested too deeply"),
        ("config.pbtxt", 'table_descriptor { name: "video"\n', "}"),
        ("config.pbtxt", "num_hosts: 1".encode("utf-16"), "UTF-8"),
        ("config.pb", (GOLDEN / "tf2_21_config_mixed.pb").read_bytes()[:20], "cut short"),
        ("config.pb", (GOLDEN / "tf2_21_fields_adam.pb").read_bytes(), "another kind of message"),
        ("config.pb", b"\x0a\x06\x0a\x01t\xf8\x06\x01", "table 't': field number 111"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_wrong_file_is_explained(name, content, expected, tmp_path):
    assert expected in error_from(tmp_path / name, content)


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "table.pb").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(ValueError, match=r"table\.pb.*larger than"):
        proto.read(tmp_path / "table.pb", Config)


def test_an_unknown_suffix_writes_nothing(tmp_path):
    with pytest.raises(ValueError, match=r"config\.yaml"):
        proto.write(tmp_path / "config.yaml", Config())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_damage_raises_nothing_but_value_errors_that_name_the_file(suffix, tmp_path):
    clean = (GOLDEN / f"tf2_21_config_mixed{suffix}").read_bytes()
    path, generator = tmp_path / f"config{suffix}", random.Random(0)
    for _ in range(200):
        start = generator.randrange(len(clean))
        inserted = bytes(generator.choices(b'{}[]<>:,"\\#\n-.9e', k=generator.randrange(3)))
        path.write_bytes(clean[:start] + inserted + clean[start + generator.choice([0, 1, 9, len(clean)]) :])
        try:
            proto.read(path, Config)
        except ValueError as error:
            assert str(path) in str(error)
