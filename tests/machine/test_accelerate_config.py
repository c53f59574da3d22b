import json
import os

import pytest

import nbenv
from nbenv._machine.software.accelerate_config import read_config
from tests.rig.tree import write_files

YAML = """\
compute_environment: LOCAL_MACHINE
distributed_type: NO
downcast_bf16: 'no'
gpu_ids: 0,1
zone: 010
num_processes: 2
debug: false
deepspeed_config:
  gradient_clipping: 1.0
tpu_env: []
"""
CONFIG = {
    "compute_environment": "LOCAL_MACHINE",
    "distributed_type": "NO",
    "downcast_bf16": "no",
    "gpu_ids": "0,1",
    "zone": "010",
    "num_processes": 2,
    "debug": False,
    "deepspeed_config": {"gradient_clipping": 1.0},
    "tpu_env": [],
}
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))


def read(tmp_path, content):
    write_files(tmp_path, {"config.yaml": content})
    return nbenv.report(accelerate_config=tmp_path / "config.yaml").accelerate.config


FORMS = {
    "plain": YAML,
    "bom": YAML.encode("utf-8-sig"),
    "crlf": YAML.replace("\n", "\r\n"),
    "utf-16": YAML.encode("utf-16"),
    "utf-16 without a bom": YAML.encode("utf-16-le"),
    "comments": "# café\n---\n" + YAML.replace("NO\n", "NO  # one GPU\n") + "...\n",
    "json": json.dumps(CONFIG, indent="\t"),
    "json with comments": "// mine\n" + json.dumps(CONFIG, indent="\t").replace("{\n", "{\n\t# why\n"),
    "json with a bom": json.dumps(CONFIG).encode("utf-8-sig"),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_is_shown_as_written(tmp_path, form):
    assert json.dumps(read(tmp_path, FORMS[form])) == json.dumps(CONFIG)


@pytest.mark.parametrize("content", ["", "\n", "# nothing\n", b"\xef\xbb\xbf", "---\n"])
def test_an_empty_file_is_an_empty_config(tmp_path, content):
    assert read(tmp_path, content) == {}


def test_aliases_and_odd_values_stay_plain_json(tmp_path):
    config = read(tmp_path, "a: &a {x: 1}\nb: {<<: *a, y: .nan}\n3: 2026-01-01\nc: !!python/name:os.getcwd x\n")
    assert config == {"a": {"x": 1}, "b": {"x": 1, "y": ".nan"}, "3": "2026-01-01", "c": "x"}


def test_a_setting_of_its_own_wins_over_an_inherited_one(tmp_path):
    config = read(tmp_path, "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}\nd: {<<: *a, x: 4}")
    assert (config["c"], config["d"]) == ({"x": 3, "y": 1, "z": 2}, {"x": 4, "y": 1})


def test_the_limits_themselves_are_allowed(tmp_path):
    (largest := tmp_path / "largest.yaml").write_text("".join(f"k{n}: []\n" for n in range(9_999)))
    assert len(read_config(largest)) == 9_999  # not through a report, whose deadline a busy machine can miss
    assert "a" in read(tmp_path, "a: " + "[" * 32 + "]" * 32)


def test_secrets_are_masked(tmp_path):
    secret = (
        "hub_token: s1\naws: {secretAccessKey: s2}\nenv: [WANDB_API_KEY=s3, A=b]\nurl: https://me:s4@example.com/x\n"
    )
    assert read(
        tmp_path, secret + "run: train --password s5\ntokenizer: bert\nmax_tokens: 5\nuse_auth_token: true"
    ) == {
        "hub_token": "***",
        "aws": {"secretAccessKey": "***"},
        "env": ["WANDB_API_KEY=***", "A=b"],
        "url": "https://***@example.com/x",
        "run": "train --password ***",
        "tokenizer": "bert",
        "max_tokens": 5,
        "use_auth_token": True,
    }


BROKEN = {
    "line 2 is not valid": "a: 1\n\ttoken: hunter2",
    "line 2 is indented with a tab": "a:\n\tb: 1",
    "line 1 has a no-break space": "a:\xa01\nb: 2",
    "line 1 is a Markdown fence": "```yaml\na: 1\n```",
    "does not hold": "- a\n- b",
    "line 1 is not UTF-8": b"a: caf\xe9 x",
    "control characters": b"abcd: \x01",
    "more than one YAML document": "a: 1\n---\nb: 2",
    "larger than 1 MiB": "#" * (2**20 + 1),
    "nested more than": "a: " + "[" * 100,
    "nest": "a: " + "[" * 500_000,
    "32 deep": '{"a":' * 100_000,
    "expands to more": LAUGHS,
    "1 MiB of text": f"a: &a {'x' * 500_000}\nb: [*a, *a, *a]",
    "10,000 values": "a:\n" + "- 1\n" * 250_000,
    "values or 1 MiB": "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(99)),
    "not a plain name": "[a]: 1",
    "undefined alias": "password: *hunter2",
    "refers to itself": "a: &a [*a]",
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_explicit_file_is_an_error(tmp_path, cause):
    with pytest.raises(nbenv.NbenvError, match=rf"config\.yaml.*{cause}") as caught:
        read(tmp_path, BROKEN[cause])
    assert "hunter2" not in str(caught.value)


def test_a_missing_or_special_explicit_file_is_an_error(tmp_path):
    with pytest.raises(nbenv.NbenvError, match=r"absent\.yaml"):
        nbenv.report(accelerate_config=tmp_path / "absent.yaml")
    with pytest.raises(nbenv.NbenvError, match="not a regular file"):
        nbenv.report(accelerate_config=tmp_path)


def test_where_the_default_is_and_that_a_broken_one_is_a_problem(here):
    for variable in ("HF_HOME", "XDG_CACHE_HOME"):
        os.environ.pop(variable, None)
    assert nbenv.report().accelerate.config_file is None
    places = {"HOME": ".cache/huggingface", "XDG_CACHE_HOME": "huggingface", "HF_HOME": "."}
    for variable, below in places.items():
        write_files(here / variable / below, {"accelerate/default_config.yaml": f"from: {variable}"})
        os.environ.update({variable: str(here / variable), "USERPROFILE": str(here / "HOME")})
        assert nbenv.report().accelerate.config == {"from": variable}
    broken = here / "HF_HOME/accelerate/default_config.yaml"
    broken.write_text("a: [")
    report = nbenv.report()
    [problem] = [problem for problem in report.problems if problem.code == "probe-failed"]
    assert str(broken) in problem.message
    assert "not valid YAML" in problem.message
    assert report.accelerate.config is None


def test_accelerates_command_may_be_absent(machine):
    assert machine.bare().report()["accelerate"] == {"executable": None, "config_file": None, "config": None}


@pytest.mark.parametrize(
    "line",
    [
        *(f"{key}: hunter2" for key in ("OPENAI_KEY", "HFTOKEN", "db_pass", "api_keys", "access_tokens")),
        *(f"run: '{command}'" for command in ("wandb login hunter2", "export A=1;WANDB_API_KEY=hunter2")),
        *(f"run: '{command}'" for command in ("--env=HF_TOKEN=hunter2", '--extra="--token hunter2"')),
        "run: 'curl -H \"Authorization: token hunter2\"'",
    ],
)
def test_secrets_in_their_many_spellings(tmp_path, line):
    assert "hunter2" not in json.dumps(read(tmp_path, line))


@pytest.mark.parametrize("piece", ["eyJ-", "a=", "://", 'token="'])
def test_masking_a_long_value_ends_within_the_deadline(tmp_path, piece):
    assert "a" in read(tmp_path, f"a: 'x{piece * 40_000}'")
