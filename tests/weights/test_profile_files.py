"""Profiles that users write."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gguf2ir.errors import OptionError, ProfileError
from gguf2ir.weights import Role, load_profile, profile_for_device
from gguf2ir.weights.profile import FORMAT_NAMES
from tests.support.fuzzing import fuzzed

HEAD = 'version = 1\ndevice = "CPU"\n'
OWN = """\
version = 1
description = "Größer für die erste Schicht"
extends = "npu"

[[rule]]
names = "blk.0.*"
format = "f16"

[[rule]]
types = ["q6_k"]
roles = ["feed-forward", "expert"]
format = "int8"
group_size = 64
symmetric = false
"""


def load(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "my profile.toml"
    path.write_bytes(text.encode(encoding))
    return load_profile(path)


def test_the_first_rule_that_passes_all_its_selectors_wins(tmp_path):
    profile = load(tmp_path, OWN)
    assert (profile.name, profile.device) == ("my profile", "NPU")

    def chosen(name, type_name, role):
        rule = profile.rule_for(name, type_name, [role])
        return rule.format, rule.group_size, rule.symmetric

    assert chosen("blk.0.ffn_down.weight", "Q6_K", Role.feed_forward) == ("f16", None, True)
    assert chosen("blk.1.ffn_down.weight", "Q6_K", Role.feed_forward) == ("int8", 64, False)
    assert chosen("blk.1.ffn_down.weight", "Q4_K", Role.feed_forward) == ("int4", 128, True)
    assert chosen("blk.1.attn_v.weight", "Q6_K", Role.attention) == ("int4", 128, True)


def test_a_matrix_that_no_rule_selects_stays_exact(tmp_path):
    assert load(tmp_path, HEAD).rule_for("w", "Q4_K", [Role.head]).format == "exact"


def test_a_file_saved_by_notepad_works_like_a_clean_one(tmp_path):
    assert load(tmp_path, OWN.replace("\n", "\r\n"), "utf-8-sig") == load(tmp_path, OWN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('device = "CPU"', "`version` is missing; it takes one of 1"),
        ('version = 2\ndevice = "CPU"\nnew = 1', "needs a newer gguf2ir"),
        ("version = 1", '`device` is missing; it takes one of "CPU", "GPU", "NPU"'),
        ('version = 1\nextends = "tpu"', '`extends` cannot be \'tpu\'; it takes one of "cpu", "cpu-fast"'),
        (HEAD + "[[rules]]", r"unknown key `rules` \(did you mean `rule`\?\)"),
        (HEAD + '[rule]\nformat = "f16"', r"begin with \[\[rule\]\]"),
        (HEAD + '[[rule]]\nformat = "int3"', 'rule 1: `format` cannot be \'int3\'; it takes one of "exact", .*"int4"'),
        (HEAD + '[[rule]]\nformat = "int4"', '`group_size` is missing; it takes one of 16, 32, 64, 128, 256, "row"'),
        (HEAD + '[[rule]]\nformat = "f16"\ngroup_size = 32', "unknown key `group_size`"),
        (HEAD + '[[rule]]\nformat = "int4"\ngroup_size = 32\nsymmetric = 2', "`symmetric` cannot be 2.* true, false"),
        (HEAD + '[[rule]]\nformat = "f16"\ntypes = ["Q4_K_M"]', '`types` cannot be .*"Q4_K"'),
        (HEAD + '[[rule]]\nformat = "f16"\nroles = ["mlp"]', '`roles` cannot be .*"feed_forward"'),
        (HEAD + '[[rule]]\nformat = "f16"\nnames = []', r"`names` cannot be \[\]; it takes patterns"),
        (HEAD + '[runtime_options]\nKV_CACHE_PRECISION = "f8"', '`KV_CACHE_PRECISION` cannot be .*"u8"'),
        (HEAD + "[runtime_options]\nACTIVATIONS_SCALE_FACTOR = -1", "a positive number"),
        (HEAD + "format =", "not valid TOML"),
        pytest.param(HEAD + "a = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="deep lists"),
        pytest.param(HEAD + "description" + ".a" * 3000 + " = 1", "nested too deeply|`description`", id="deep keys"),
        pytest.param("version = " + "9" * 5000, "thousands of digits", id="long number"),
        pytest.param("version = 0x" + "f" * 5000, "thousands of digits", id="long hexadecimal"),
        pytest.param(
            HEAD + "runtime_options.ACTIVATIONS_SCALE_FACTOR = " + "9" * 400, "positive number", id="no float"
        ),
    ],
)
def test_a_mistake_names_the_key_and_the_allowed_values(tmp_path, text, message):
    with pytest.raises(ProfileError, match=message):
        load(tmp_path, text)


VALUES = st.sampled_from(
    ["1", "-1", "0", "1e999", "nan", "true", '""', '"int4"', '"row"', '"npu"', '"[a-"', "[]", "[[]]",
     '["head", 1]', "{}", "[{}]", "{format = []}", "1979-05-27", "07:32:00", '"\\u0000"']
)  # fmt: skip
KEYS = st.sampled_from(
    ["version", "description", "extends", "device", "runtime_options", "rule", "names", "types", "roles", "format",
     "group_size", "symmetric", "rule.format", "runtime_options.KV_CACHE_PRECISION", "ACTIVATIONS_SCALE_FACTOR"]
)  # fmt: skip
LINES = st.builds("{} = {}".format, KEYS, VALUES) | st.sampled_from(["", "[[rule]]", "[runtime_options]"]) | st.text()


@fuzzed
@given(st.lists(st.tuples(st.integers(0, OWN.count("\n") - 1), LINES), min_size=1, max_size=3))
def test_any_profile_is_read_or_refused(tmp_path, changes):
    lines = OWN.splitlines()
    for number, line in changes:
        lines[number] = line
    with suppress(ProfileError):
        profile = load(tmp_path, "\n".join(lines))
        assert profile.rule_for("blk.0.ffn_up.weight", "Q4_K", [Role.feed_forward]).format in FORMAT_NAMES


def test_another_encoding_is_named_as_the_cause(tmp_path):
    with pytest.raises(ProfileError, match="save it as UTF-8"):
        load(tmp_path, OWN, "utf-16")


def test_unknown_names_list_the_known_ones():
    with pytest.raises(ProfileError, match="cpu, cpu-fast, gpu"):
        load_profile("npu-int4")
    with pytest.raises(OptionError, match="CPU, GPU, NPU"):
        profile_for_device("TPU")
