import os
import re
from pathlib import Path
from typing import Annotated

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from underrun.errors import UsageError
from underrun.monitor.settings import Settings, load
from underrun.records import Record
from underrun.settings import Address, read_token, values
from underrun.settings.loader import all_keys, read_record
from underrun.text import printable

MANUAL = Path(__file__).parents[2] / "docs/reference/settings.md"
SAMPLE = "# réglages\nlisten: 0.0.0.0:9\ntriggers:\n  warmup: 45s\n"
fuzzing = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.fixture
def loaded(tmp_path):
    def read(content):
        path = tmp_path / "underrun.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path)

    return read


def parse_duration(text):
    return values.parse_argument("--for", text, values.duration(least="0s"))


def nested(key, value):
    lines = [f"{'  ' * depth}{name}:" for depth, name in enumerate(key.split("."))]
    return "\n".join(lines) + f" {value}\n"


def test_the_manual_gives_every_key_with_its_true_default(loaded):
    rows = dict(re.findall(r"^\| `([a-z_.]+)` \| ([^|]+) \|", MANUAL.read_text(), re.MULTILINE))
    keys = set(all_keys(Settings))
    assert set(rows) == {key for key in keys if not any(k.startswith(f"{key}.") for k in keys)}
    for key, default in rows.items():
        if default.startswith("`"):
            assert loaded(nested(key, default.strip("`"))) == load(None), key


@pytest.mark.parametrize(
    "text",
    ["", "# nothing\n", "---\n", "{}", "triggers:\n", "auth: {read_token_file: null}\n---\n"],
)
def test_empty_files_and_sections_give_the_defaults(loaded, text):
    assert loaded(text) == load(None)


def test_a_section_keeps_the_defaults_of_keys_that_it_leaves_out(loaded):
    triggers = loaded("triggers: {hang: {enabled: no}, slowdown: {factor: 2}}").triggers
    assert (triggers.hang.enabled, triggers.hang.for_s) == (False, 300)
    assert (triggers.slowdown.factor, triggers.slowdown.for_s) == (2, 30)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_from_any_editor_read_alike(loaded, encoding, newline):
    found = loaded(SAMPLE.replace("\n", newline).encode(encoding))
    assert (found.listen, found.triggers.warmup_s) == (Address("0.0.0.0", 9), 45)


@pytest.mark.parametrize(
    ("key", "text", "attribute", "value"),
    [
        ("triggers.low_utilization", "{below: 35%}", "below", 0.35),
        ("triggers.low_utilization", "{below: '.5'}", "below", 0.5),
        ("triggers.slowdown", "{factor: 2x}", "factor", 2),
        ("triggers.hang", "{for: 30}", "for_s", 30),
        ("triggers.hang", "{for: 010}", "for_s", 10),
        ("triggers", "{warmup: 0}", "warmup_s", 0),
        ("triggers", "{observe_only: On}", "observe_only", True),
        ("triggers.budget", "{per_owner: 0}", "per_owner", 0),
        ("retention", "{max_size: 1.5 GB}", "max_size_bytes", 1_500_000_000),
        ("retention", "{max_size: 2Gi}", "max_size_bytes", 2 * 2**30),
        ("retention", "{max_age: 2\u00a0weeks}", "max_age_s", 14 * 86400),
        ("retention", "{max_age: 30s}", "max_age_s", 30),
        ("retention", "{max_age: 30 min}", "max_age_s", 1800),
        ("retention", "{max_age: 60m}", "max_age_s", 3600),
        ("retention", "{max_age: 3600}", "max_age_s", 3600),
    ],
)
def test_values_as_people_type_them(loaded, key, text, attribute, value):
    section = loaded(nested(key, text))
    for name in key.split("."):
        section = getattr(section, name)
    assert getattr(section, attribute) == value


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("9400", "127.0.0.1:9400"),
        (":9400", "0.0.0.0:9400"),
        ("localhost:0", "localhost:0"),
        ("'[::1]:80'", "[::1]:80"),
    ],
)
def test_addresses(loaded, text, address):
    assert str(loaded(f"listen: {text}").listen) == address


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("triggers.low_utilization.below", "50", "50%"),
        ("triggers.low_utilization.below", "0,5", "0.5"),
        ("triggers.low_utilization.below", ".nan", "a share"),
        ("triggers.slowdown.factor", "1", "above 1"),
        ("triggers.hang.for", "1:30", "a duration"),
        ("triggers.hang.enabled", "maybe", "true or false"),
        ("triggers.hang", "false", "enabled"),
        ("triggers.warmup", "-1s", "at least 0s"),
        ("sampling.interval", "0", "at least 10ms"),
        ("capture.steps", "2.5", "a whole number"),
        ("retention.max_size", "10", "10GiB"),
        ("retention.max_size", "50000", "50000B if you do mean that"),
        ("retention.max_age", "3M", "a duration"),
        ("retention.max_age", "30", "after 30 seconds. Write days or weeks, like 30d"),
        ("retention.max_age", "3599.0", "or 3599.0s if you do mean that"),
        ("retention.max_age", "6 m", "or 6min if you do mean that"),
        ("data_dir", "$UNDERRUN_TEST_UNSET/data", "UNDERRUN_TEST_UNSET is not"),
        ("data_dir", "${SCRATCH:-/tmp}/data", "$NAME or ${NAME}"),
        ("data_dir", "/data/$(hostname)", "$NAME or ${NAME}"),
        ("listen", "localhost", "a port"),
        ("listen", "1.2.3.999:80", "a host"),
        ("listen", "host:65536", "65535"),
        ("listen", "::1:80", "[::1]"),
        ("socket", "/" + "é" * 54, "107 bytes"),
    ],
)
def test_a_bad_value_is_named_with_its_place_and_what_was_expected(loaded, key, value, expected):
    with pytest.raises(UsageError) as error:
        loaded(nested(key, value))
    place = f"underrun.yaml, line {key.count('.') + 1}: {key} is '{value}'; expected "
    assert place in str(error.value)
    assert expected in str(error.value).partition(place)[2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("trigers: {}", "unknown key trigers. Did you mean triggers?"),
        ("triggers: {Observe-Only: true}", "Did you mean triggers.observe_only?"),
        ("triggers:\nwarmup: 1s", "line 2: unknown key warmup. Did you mean triggers.warmup?"),
        ("triggers.warmup: 1s", "Indent each key under its section"),
        ("capture: {steps:5}", "Put a space after the colon"),
        ("capture: {zzz: 5}", "The keys here are steps"),
        ("triggers:\nlisten: 1\ntriggers:", "line 3: triggers is given twice, first on line 1"),
        ("listen: [a, b]", "listen is a list"),
        ("listen = 80", "expected `key: value` pairs"),
        ("listen: [::1]:80", "quotes"),
        ("triggers:\n\twarmup: 1s", "line 2: YAML does not allow a tab"),
        ("listen: 1\n---\nlisten: 2", "a second document"),
        (SAMPLE.encode("cp1252"), "Save it as UTF-8"),
        ("listen: 1\n\x1b[2J", "line 2: the character U+001B"),
        ('data_dir: "a\\0b"', "no control characters"),
        ('data_dir: "\\UFFFFFFFF"', "backslash"),
        ("triggers: &a {hang: *a}", "unknown key triggers.hang.hang"),
        pytest.param("listen:\n" + "- " * 100_000, "nested too deeply", id="deep"),
        pytest.param("#" * 300_000, "over 256 KiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(loaded, content, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        loaded(content)


def test_what_is_no_file_is_refused_without_waiting(tmp_path):
    for path, cause in [(tmp_path / "absent", "No such file"), (tmp_path, "Is a directory")]:
        with pytest.raises(UsageError, match=cause):
            load(path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match="is empty"):
        read_token(tmp_path / "pipe")


def test_paths_are_relative_to_the_file_or_the_home(loaded, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    found = loaded("data_dir: data\nauth: {read_token_file: ~/token}")
    assert found.data_dir == tmp_path / "data"
    assert found.auth.read_token_file == Path("/home/someone/token")


def test_variables_in_paths_are_expanded_and_an_empty_one_is_refused(loaded, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("SCRATCH", "/scratch")
    found = loaded("socket: $HOME/u.sock\ndata_dir: ${SCRATCH}1/share$/$$HOME")
    assert found.socket == Path("/home/someone/u.sock")
    assert found.data_dir == Path("/scratch1/share$/$HOME")
    monkeypatch.setenv("SCRATCH", "")
    with pytest.raises(UsageError, match="SCRATCH is not"):
        loaded("data_dir: $SCRATCH/data")


@pytest.mark.parametrize("name", ["$HOME", "a$unset", "a$$b", "$(date)"])
def test_a_path_that_exists_as_it_is_written_is_not_expanded(loaded, tmp_path, name):
    (store := tmp_path / name / "data").mkdir(parents=True)
    assert loaded(f"data_dir: {store}").data_dir == store


def test_a_schema_may_have_lists_and_check_keys_against_each_other(tmp_path):
    class Example(Record, frozen=True):
        hosts: tuple[Annotated[Address, values.address], ...] = ()

        def __post_init__(self):
            if len(set(self.hosts)) < len(self.hosts):
                raise ValueError("a host is listed twice.")

    (path := tmp_path / "example.yaml").write_text("hosts: [a:1, b:2]")
    assert read_record(path, Example).hosts == (Address("a", 1), Address("b", 2))
    path.write_text("hosts: [a:1, a:1]")
    with pytest.raises(UsageError, match=r"line 1: .*listed twice"):
        read_record(path, Example)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("30", 30), ("250ms", 0.25), ("1.5 min", 90), ("1h30m", 5400), ("1d 1s", 86401), ("1e3", 1e3)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "s", "-1", "nan", "inf", "1m30", "5 parsecs", "9" * 400])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(UsageError, match=r"--for is .*; expected a duration"):
        parse_duration(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_token_is_read_without_what_editors_add(tmp_path, encoding):
    (tmp_path / "token").write_bytes("s3cret+/=\r\n".encode(encoding))
    assert read_token(tmp_path / "token") == "s3cret+/="


@pytest.mark.parametrize(
    "text", [" \n", "s3cret\nmore", "Bearer s3cret", "s3creté", "s3cret" * 999]
)
def test_a_bad_token_is_refused_without_being_shown(tmp_path, text):
    (tmp_path / "file").write_text(text)
    with pytest.raises(UsageError) as error:
        read_token(tmp_path / "file")
    assert "s3cret" not in str(error.value).replace(str(tmp_path), "")


def assert_loads_or_explains(loaded, content):
    try:
        assert isinstance(loaded(content), Settings)
    except UsageError as error:
        assert "underrun.yaml" in str(error)
        assert printable(str(error)) == str(error)


PIECES = [*"\n\t :-[]{},&*!|>'\"%#?\\~.", "  ", "!!", "---", "<<", "1", "s", "\\U", "\\x"]
KEYS = sorted(all_keys(Settings))


@fuzzing
@given(st.binary() | st.lists(st.sampled_from(PIECES + KEYS[:8])).map("".join))
def test_any_file_loads_or_is_explained(loaded, content):
    assert_loads_or_explains(loaded, content)


@fuzzing
@given(st.sampled_from(KEYS), st.text() | st.text("0123456789.e-+%:smhGiB[]~/ ") | st.floats())
def test_any_value_loads_or_is_explained(loaded, key, value):
    assert_loads_or_explains(loaded, nested(key, yaml.dump([value], default_flow_style=True)[1:-2]))
