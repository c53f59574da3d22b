"""`config=`, and the table of experiments."""

import argparse
import dataclasses
import enum
import json
import math
import re
import threading
from pathlib import Path

import pytest

import nbenv
from nbenv._checkpoints.folder import experiments, model_survey
from nbenv._checkpoints.folder import manifest as stored
from nbenv._commands import cli
from tests.checkpoints.loop.test_loops import as_in_a_new_process
from tests.checkpoints.test_checkpoints import names, save_steps, trainers

pytestmark = pytest.mark.filterwarnings("error:nbenv")


@dataclasses.dataclass
class Settings:
    lr: float = 0.01
    batch: int = 32


Mode = enum.Enum("Mode", "FAST")


def folder_of(env, config):
    return env.checkpoints({"a": []}, config=config).save(1).path.parent.name


def name_of(env, config):
    return re.search(r"([^/\\]+)', keep", repr(env.checkpoints(config=config)))[1]


def test_the_folders_name_is_fixed_for_good(env):
    assert folder_of(env, {"lr": 0.01, "batch": 32}) == "batch=32,lr=0.01-0c8ee6b6"
    alike = (Settings(), argparse.Namespace(batch=32.0, lr=1e-2), {"batch": 32, "lr": 0.01})
    assert {name_of(env, config) for config in alike} == set(names(env.paths.model))


def test_every_config_gets_a_safe_name_of_its_own(env):
    values = ["a", "A", "a/b", "a:b", "..", "", " ", "CON", "日本", "中国", "x" * 500, "x" * 501, "1", 1, True, None]
    values += [math.nan, -math.inf, [1], [[1]], {"v": 1}, {}, 1e-30, Mode.FAST, "$(rm)'\n"]
    configs = [{}, {"aux.weight": 1}, {"": 1}, {"-rf": 1}, *({"v": value} for value in values)]
    found = [name_of(env, config) for config in configs]
    assert len({name.lower() for name in found}) == len(configs)
    assert [name for name in found if not re.fullmatch(r"(?!aux\.|-)[\w=,.+-]{0,55}-[0-9a-f]{8}", name, re.ASCII)] == []


def test_the_name_is_the_same_in_another_process_and_project(machine):
    code = """
        env = nbenv.setup(%r, show=False)
        config = {"tags": {"a", "b", "c", "d"}, "data": env.paths.data / "x.csv"}
        tell(env.checkpoints({"a": []}, config=config).save(1).path.parent.name)
    """
    assert len({machine.with_variables(PYTHONHASHSEED=seed).run(code % seed) for seed in "12"}) == 1


def test_a_dataclass_counts_with_its_class_and_with_what_has_no_annotation(env):
    def made(name, **others):
        return dataclasses.make_dataclass(name, [("alpha", float, 1.0)], namespace=others)()

    configs = [
        {"augment": made("Mixup")},
        {"augment": made("CutMix")},
        made("C", smoothing=0.1),
        made("C", smoothing=0.2),
    ]
    assert len({name_of(env, config) for config in configs}) == 4
    assert name_of(env, made("C", device="cuda", act=print)) == name_of(env, {"alpha": 1})
    of_0_3 = folder_of(env, {"augment": {"alpha": 1}})
    assert env.checkpoints({"a": []}, config=configs[0]).save(2).path.parent.name == of_0_3
    assert [name_of(env, config) == of_0_3 for config in configs[:2]] == [True, False]


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    "config", [[1], "lr", Settings, {"f": lambda: 1}, {"o": [object()]}, {(1, 2): 3}, {1: 1, "1": 2}, {"l": LOOP}]
)
def test_what_has_no_stable_form_is_refused(env, config):
    with pytest.raises(TypeError, match="config"):
        env.checkpoints({"a": []}, config=config)


def test_a_secret_is_in_no_name_and_no_file(env, said):
    token = "hf_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3o"
    folder_of(env, {"hub_token": "plain-words", "url": f"https://example.org/?token={token}", "lr": 1})
    env.checkpoints({"a": []}, config={"hub_token": "other", "url": token, "lr": 1}).restore()
    seen = (
        said()
        + repr(env.experiments())
        + "".join(f"{path}{path.read_text()}" for path in env.paths.model.rglob("*.json"))
    )
    assert "a hidden setting differs" in seen
    assert token[3:12] not in seen
    assert "plain-words" not in seen


@pytest.mark.parametrize("key", ["9f3c1b7a5d2e8f406a1c3e5b7d9f0a2c4e6b8d01", "opensesame"])
@pytest.mark.parametrize(
    "holding",
    [
        lambda key: {"api_keys": {"wandb": key}},
        lambda key: {"secrets": [{"service": {"value": key}}]},
        lambda key: {"argv": ["--verbose", "--token", key]},
        lambda key: {"argv": [f"--token={key}"]},
        lambda key: {"headers": [("Authorization", key)]},
    ],
)
def test_a_secret_is_found_at_any_depth(env, holding, key):
    path = folder_of(env, {"lr": 0.1, **holding(key)})
    assert Path(path).name.startswith("lr=0.1-")
    assert [file for file in env.paths.model.rglob("*.json") if key in file.read_text()] == []


def test_only_numbers_and_short_plain_words_go_into_a_name(env):
    key = "9f3c1b7a5d2e8f406a1c"
    config = {"a": "bert-base-uncased", "b": True, "c": [2, 3], "d": "two words", "e": key, key: 1}
    assert Path(folder_of(env, config)).name[:-9] == "a=bert-base-uncased,b=True,c=2_3"
    assert key not in repr(env.experiments())


def test_a_folder_that_was_named_for_other_settings_of_the_same_config_is_found(env):
    config = {"lr": 0.1, "data": "my/own data"}
    saved = env.checkpoints({"a": []}, config=config).save(7).path.parent
    saved.rename(saved.with_name(f"data=my_own_data,{saved.name}"))  # as release 0.3 named it
    assert env.checkpoints({"a": []}, config=config).restore() == 7


def test_a_changed_config_is_a_new_experiment_and_changing_it_back_resumes(env, said):
    save_steps(env, [None] * 2, config={"lr": 0.1, "net": {"depth": 2}})
    save_steps(env, [None], config={"lr": 0.01, "net": {"depth": 2}})
    assert env.checkpoints({"history": []}, config={"lr": 0.01, "net": {"depth": 3}, "new": "x"}).restore() == 0
    assert "new experiment: net.depth is 3 (was 2) and new is 'x' (was not set)." in said()
    assert env.checkpoints({"history": []}, config={"net": {"depth": 2}, "lr": 0.1}).restore() == 2


def test_adding_a_config_says_that_the_old_run_is_kept(env, said):
    save_steps(env, [None], folder="a")
    assert env.checkpoints({"history": []}, folder="a", config={"lr": 1}).restore() == 0
    assert f"{env.paths.model / 'a'} have no config, and are kept" in said()


def test_the_table(env, capsys):
    assert repr(env.experiments()) == "No checkpoint has been saved."
    trainers(env.paths.model / "bert", 7, best_global_step=7, best_metric=0.75)
    save_steps(env, [3, 1, 2], config={"<b>": "<i>", "same": 5}, best="min")
    last = save_steps(env, [3, 4], folder="deep/er", config={"<b>": 2, "same": 5}, best="max").latest().path
    table = env.experiments()
    assert [(each.step, each.metric) for each in table] == [(7, 0.75), (3, 1), (2, 4)]
    assert (table[2].folder, table[2].config) == (last.parent, {"<b>": 2, "same": 5})
    files = [path for path in last.parent.rglob("nbenv-*") if path.name != stored.MANIFEST]
    assert table[2].size == sum(path.stat().st_size for path in files)
    assert table[0].size > 100
    assert repr(table).splitlines()[0].split() == ["Folder", "<b>", "Step", "Best", "metric", "Saved", "Size"]
    assert "&lt;b&gt;" in table._repr_html_()
    assert not re.search("<b>|<i>", table._repr_html_())
    assert f"deep/er/{last.parent.name}/checkpoint-2" in str(nbenv.setup("p", show=False))
    capsys.readouterr()
    assert cli.main(["experiments", "p", "--json"]) == 0
    assert [Path(row["folder"]) for row in json.loads(capsys.readouterr().out)] == [each.folder for each in table]
    assert cli.main(["experiments", "p"]) == 0
    assert capsys.readouterr().out == f"{table}\n"
    assert cli.main(["experiments", "absent"]) == 1


def test_a_damaged_checkpoint_in_a_subfolder_is_reported(env):
    save_steps(env, [None])
    (save_steps(env, [None] * 2, folder="new").latest().path / "nbenv-state.pkl").unlink()
    again = nbenv.setup("p", show=False)
    assert "new/checkpoint-1" in str(again)
    assert [each.code for each in again.problems] == ["checkpoint-incomplete"]


def test_a_folder_that_hangs_holds_up_neither_the_table_nor_the_panel(env, monkeypatch):
    for folder in ("a", "z"):
        save_steps(env, [None], folder=folder)
    examine, stuck = stored.examine, threading.Event()
    monkeypatch.setattr(
        stored, "examine", lambda step, path: (path.parent.name == "z" and stuck.wait(), examine(step, path))[1]
    )
    monkeypatch.setattr(experiments, "_SECONDS", 1)
    monkeypatch.setattr(model_survey, "_CHECKPOINT_SECONDS", 1)
    with pytest.warns(UserWarning, match="slow to read"):
        assert [each.folder.name for each in env.experiments()] == ["a"]
    assert "Ready" in str(nbenv.setup("p", show=False))
    stuck.set()


def test_the_panel_says_when_old_runs_take_a_tenth_of_what_is_free(env, monkeypatch):
    def problems(free):
        monkeypatch.setattr("nbenv._project.survey.System.disk_usage", lambda system, path: (10**12, 0, free))
        return [each for each in nbenv.setup("p", show=False).problems if each.code == "old-runs"]

    def run(size, rate):
        as_in_a_new_process()
        for _ in env.loop(range(1)):
            filled = bytes([rate]) * size
        return filled

    run(900_000, 1)
    for _ in env.loop(range(1)):  # another loop's run is no old one
        filled = bytes(500_000)
    assert filled
    assert not problems(1000)
    run(10, 2)
    old = env.experiments()[0].size
    assert not problems(11 * old)
    [problem] = problems(9 * old)
    assert re.search(r"Old runs take .*env.experiments\(\)", f"{problem.message} {problem.fix}")
    run(900_000, 1)
    assert not problems(9 * old)


def test_the_best_run_needs_scores_that_can_be_compared(env):
    with pytest.raises(nbenv.NbenvError, match="No run has a best metric"):
        env.experiments().best()
    for folder, metric in (("a", 1), ("b", 2)):
        save_steps(env, [metric], folder=folder, best="max")
    assert env.experiments().best().folder.name == "b"
    save_steps(env, [0], folder="c", best="min")
    with pytest.raises(nbenv.NbenvError, match="cannot be compared"):
        env.experiments().best()
