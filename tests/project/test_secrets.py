import json
import os
from pathlib import Path

import pytest

import nbenv
from nbenv._base.redaction import mask_secrets
from tests.rig import needs
from tests.rig.tree import write_files

VALUE = "correct<horse>"


@pytest.fixture
def env(here):
    return nbenv.setup("pets", show=False)


def test_the_environment_then_the_project_then_the_working_directory(env, here):
    write_files(here, {".env": "A=cwd\nB=cwd\nC=cwd\nD=cwd", "pets/.env": "A=project\nB=project\nC=\nUNASKED=1"})
    os.environ.update(A="variable", D="")
    assert [env.secret(name) for name in "ABCD"] == ["variable", "project", "cwd", "cwd"]
    assert os.environ["B"] == "project"
    assert "UNASKED" not in os.environ


def test_it_is_a_string_that_does_not_show(env):
    from IPython.lib.pretty import pretty

    os.environ["A"] = VALUE
    secret = env.secret("A")
    assert isinstance(secret, str)
    assert [f"{secret}", str(secret), json.loads(json.dumps(secret))] == [VALUE] * 3
    assert [repr(secret), pretty(secret), str({"a": secret})] == ["'***'", "'***'", "{'a': '***'}"]


@pytest.mark.parametrize("name", [".env", ".env.txt"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_as_notepad_saves_it(env, name, encoding):
    text = 'A=pa$s${HOME}é\r\n# note\r\nexport B = "x y" # why\r\nC="1\r\n2"\r\n'
    Path(name).write_bytes(("\ufeff" + text if encoding == "utf-16-be" else text).encode(encoding))
    assert [env.secret(name) for name in "ABC"] == ["pa$s${HOME}é", "x y", "1\n2"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("A=hunter2é".encode("cp1252"), "not UTF-8"),
        ("A=“hunter2”".encode(), "curly quotes"),
        ("A=hunter2\u200bx".encode(), "invisible zero width space"),
        (b"A=-----BEGIN KEY-----\nhunter2\n-----END KEY-----\n", "several lines"),
        (b'A={\n  "key": "hunter2"\n}\n', "several lines"),
        (b"export A=hunter2\r\nx9/Qa+b==\r\nC=1\r\n", "several lines"),
        *((line, "mentions it, but gives it no value") for line in (b"A: hunter2", b'A="hunter2', b"a=hunter2")),
    ],
)
def test_a_line_that_cannot_be_read_is_named_but_not_quoted(env, caplog, line, words):
    Path(".env").write_bytes(b"B=fine\n" + line)
    with pytest.raises(nbenv.NbenvError, match=words) as caught:
        env.secret("A")
    assert "hunter2" not in str(caught.value) + caplog.text
    assert env.secret("B") == "fine"


def test_what_is_whole_is_taken_without_the_invisible_characters_around_it(env):
    key = "-----BEGIN KEY-----\nabc\n-----END KEY-----\n"
    text = f"A='{key}'\nB=\u200babcd \u2060\nEMPTY=\nC={{\"a\": [1]}}\nDEBUG\nD=p{{w\ne=f\nE=👩\u200d💻\n"
    Path(".env").write_text(text, encoding="utf-8")
    os.environ["F"] = "abcd\ufeff"
    assert [env.secret(name) for name in "ABCDEF"] == [key, "abcd", '{"a": [1]}', "p{w", "👩\u200d💻", "abcd"]


def test_a_missing_secret_and_bad_input(env, here):
    write_files(here, {".env/bin/python": "", "pets/.env": "#" * (100 * 1024 + 1)})
    with pytest.raises(nbenv.NbenvError, match=r"A is not available.*larger than 100 KiB.*`A=` in .*pets.\.env or "):
        env.secret("A")
    assert [env.secret("A", None), env.secret("A", default="none")] == [None, "none"]
    assert "A" not in os.environ
    for name, kind in (("", ValueError), ("A B", ValueError), ("A=1", ValueError), (None, TypeError)):
        with pytest.raises(kind, match="name must be"):
            env.secret(name, "none")
    with pytest.raises(nbenv.NbenvError) as caught:
        env.secret(f"hf_{'a' * 30}")
    assert "aaaa" not in str(caught.value)


def test_once_fetched_it_is_masked_in_every_view(here):
    write_files(here, {"config.yaml": f"note: is {VALUE}\n{VALUE}: 1"})
    env = nbenv.setup("a-horse", show=False)
    earlier = nbenv.report(accelerate_config="config.yaml")
    assert VALUE in repr(earlier)
    assert "a-horse" in str(env)
    os.environ.update(A=VALUE, B="a-horse", SHORT="1")
    assert [env.secret(name) for name in ("A", "B", "SHORT")]
    assert mask_secrets(f"f({VALUE}, 1)") == "f(***, 1)"
    later = nbenv.report(accelerate_config="config.yaml")
    assert later.accelerate.config == {"note": "is ***", "***": 1}
    for report in (earlier, later, env.report):
        views = [repr(report), report._repr_html_(), report.to_markdown(), json.dumps(report.to_dict())]
        assert "horse" not in "".join(views)
    assert "horse" not in str(env) + env._mime_()[1]
    assert env.paths.project.name == "a-horse"


def test_once_fetched_it_is_masked_in_the_cells_that_came_before(machine):
    kernel = machine.kernel()
    kernel.run("import os, nbenv; env = nbenv.setup('pets')")
    kernel.run(f"os.environ['A'] = {VALUE!r}")
    kernel.run("env.secret('A')")
    shown = kernel.run("display(env.cells(), env.runs()[-1]); print(env.cells()[1])")
    assert "os.environ" in shown.stdout
    assert "horse" not in shown.html + shown.text + shown.stdout


def test_a_secret_that_is_one_of_our_own_words_changes_no_field(here):
    env = nbenv.setup(show=False)
    os.environ["STAGE"] = env.platform
    assert env.secret("STAGE") == env.platform == env.report.host.platform
    assert "CPU" in str(env)


def test_on_colab(colab):
    write_files(colab.control, {"secrets.json": json.dumps({"A": f"{VALUE}\n", "LOCKED": None, "BOTH": "vault"})})
    kernel = colab.kernel()
    kernel.run("import nbenv; env = nbenv.setup('pets'); open('.env', 'w').write('BOTH=file\\nFILE=file')")
    assert kernel.run("env.secret('A')").text == "'***'"
    assert kernel.value("[env.secret(name) for name in ('A', 'BOTH', 'FILE')]") == [VALUE, "vault", "file"]
    assert "Add it under Secrets (the key" in kernel.attempt("env.secret('ABSENT')").error
    assert "not for this notebook. Switch on its Notebook access" in kernel.attempt("env.secret('LOCKED')").error
    assert kernel.value("env.secret('LOCKED', 'none')") == "none"
    script = colab.script("""
        from nbenv._base.redaction import mask_secrets
        env = nbenv.setup(show=False)
        tell([mask_secrets(os.environ["A"]), env.secret("A"), error_of(lambda: env.secret("CHILD"))])
    """)
    masked, value, error = colab.told(kernel.run(f"!python {script}"))[0]
    assert (masked, value) == ("***", VALUE)
    assert "Only a cell can read" in error
    assert colab.events.count("secret:A") == 1
    assert "secret:CHILD" not in colab.events
    written = [path for folder in (colab.my_drive, colab.tmp, colab.home) for path in folder.rglob("*")]
    assert written
    assert not any(VALUE.encode() in path.read_bytes() for path in written if path.is_file())

    (colab.control / "secrets.json").unlink()
    for name in ("FIRST", "SECOND"):
        assert "did not answer" in kernel.attempt(f"nbenv.setup('pets').secret({name!r})").error
    assert "secret:FIRST" in colab.events
    assert "secret:SECOND" not in colab.events
    write_files(
        colab.control, {"secrets.json": json.dumps({"FIRST": "1\u200b", "SECOND": "2"})}
    )  # a dialog is answered
    assert kernel.value("[env.secret('FIRST'), env.secret('SECOND')]") == ["1", "2"]


def test_on_kaggle(machine):
    found = (
        machine.bare()
        .as_kaggle()
        .run("""
        env = nbenv.setup(show=False)
        def ask(name, service):
            Path(os.environ["FAKE_COLAB"], "secrets.json").write_text(json.dumps(service))
            return error_of(lambda: env.secret(name)) or os.environ[name]
        no_token = ask("A", {})
        os.environ["KAGGLE_USER_SECRETS_TOKEN"] = "made-up"
        refusals = [ask("B", service) for service in ({}, {"B": None}, 403, 503)]
        tell([no_token, ask("A", "off"), ask("A", {"A": "1"}), *refusals, ask("C", "slow"), ask("D", {"D": "1"})])
    """)
    )
    expected = ["CredentialError", "Settings > Internet", "1", "tick its box", "tick its box", "start a new one"]
    expected += ["in a minute", "did not answer", "did not answer"]
    assert all(words in text for words, text in zip(expected, found, strict=True))
    assert found[2] == "1"
    assert "Internet" not in "".join(found[3:7])
    assert machine.events == ["secret:B"] * 4 + ["secret:A"] * 2 + ["secret:C"]


@pytest.mark.full
def test_jax_imports_beside_the_colab_stand_in(machine):
    needs.module("jax")
    machine.as_colab().with_variables(JAX_PLATFORMS="cpu")
    assert machine.run("import google.colab, jax; tell('google.colab.output' in sys.modules)")
