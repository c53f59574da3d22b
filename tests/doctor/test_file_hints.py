"""The hint for a file that is not what its name says. The loaders are real."""

import gzip
import io
import os
import pickle
import tarfile
import zipfile

import pytest

from nbenv._doctor.hints.error_hints import hint_for
from tests.rig import needs
from tests.rig.facts import MadeFacts
from tests.rig.tree import write_files

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0f' * 32}\nsize 123456789\n".encode()
PAGE = b"<!DOCTYPE html>\n<html>\n<title>Quota, exceeded</title>,\n,,,,"
IMPORTS = "import gzip, json, os, pathlib, pickle, tarfile, zipfile, numpy, pandas, safetensors.torch, torch"
# Each file's name, the line that writes it, and the line that reads it.
FORMATS = {
    "a.pt": ("torch.save(torch.ones(9000), path)", "torch.load(path)"),
    "a.safetensors": ("safetensors.torch.save_file({'w': torch.ones(9000)}, path)", "safetensors.torch.load_file(path)"),
    "b.safetensors": ("safetensors.torch.save_file({'w': torch.ones(9)}, path)", "safetensors.safe_open(folder / 'b.safetensors', 'pt')"),
    "a.npy": ("numpy.save(path, numpy.ones(9000))", "numpy.load(path)"),
    "a.npz": ("numpy.savez(path, numpy.ones(9000))", "numpy.load(path)"),
    "a.pkl": ("path.write_bytes(pickle.dumps(list(range(9000))))", "with open(path, 'rb') as f:\n    x = pickle.load(f)"),
    "b.pkl": ("path.write_bytes(pickle.dumps(list(range(9000))))", "pickle.load(open('b.pkl', 'rb'))"),
    "a.zip": ("with zipfile.ZipFile(path, 'w') as z: z.writestr('a', 'a' * 9000)", "zipfile.ZipFile(path).extractall()"),
    "a.tar.gz": (
        "open('a', 'wb').write(os.urandom(90000))\nwith tarfile.open(path, 'w:gz') as t: t.add('a')",
        "with tarfile.open(path) as archive:\n    archive.extractall('out', filter='data')",
    ),
}  # fmt: skip


@pytest.fixture
def run(here, caplog):
    """Runs a cell, and returns the hint under its error."""
    for name in ("torch", "safetensors", "pandas"):
        needs.module(name)
    variables = {"__name__": "__main__", "folder": here}
    exec(IMPORTS, variables)

    def run(code, *, fails=True, **values):
        variables.update(values)
        if not fails:
            return exec(code, variables)
        with pytest.raises(Exception) as caught:
            exec(code, variables)
        return hint_for(caught.value, lambda: MadeFacts().facts)

    caplog.set_level("DEBUG", "nbenv")
    yield run
    assert not [each for each in caplog.get_records("call") if "a hint" in each.getMessage()]  # silence by a crash


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.full
def test_each_flaw_of_each_format(run, here, name):
    (write, read), path = FORMATS[name], here / name
    run(write, fails=False, path=path)
    run(read, fails=False)
    whole = path.read_bytes()
    flaws = {
        POINTER: "only a Git LFS pointer",
        PAGE: "a web page",
        b"": "empty",
        b"Rar!\x1a\x07" * 9: "really a rar file",
    }
    for content, words in {**flaws, whole[: len(whole) * 3 // 4]: "cut off after"}.items():
        path.write_bytes(content)
        assert f"{name} is {words}" in (run(read) or ""), words


@pytest.mark.full
def test_text_formats_and_archives_of_another_kind(run, here):
    with zipfile.ZipFile(zipped := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("train.csv", "a,b\n" * 99)
    with tarfile.open(fileobj=(plain := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a"))
    noise = "import PIL.Image; PIL.Image.frombytes('L', (99, 99), os.urandom(9801)).save(picture, 'jpeg')"
    run(noise, fails=False, picture=(picture := io.BytesIO()))
    for name, content, line, words in (
        ("a.csv", zipped.getvalue(), "pandas.read_csv('a.csv')", "really a zip file"),
        ("a.csv", PAGE, "pandas.read_csv('a.csv')", "a web page"),
        ("a.csv", b"", "pandas.read_csv(path)", "empty"),
        ("a.json", POINTER, "json.load(open(path))", "only a Git LFS pointer"),
        ("a.json", PAGE, "json.loads(path.read_text())", "a web page"),
        ("a.zip", gzip.compress(b"a"), "zipfile.ZipFile(path)", "really a gz file"),
        ("a.tar.gz", plain.getvalue(), "tarfile.open(path, 'r:gz')", "really a tar file"),
        ("a.zip", b"404: Not Found", "zipfile.ZipFile(path)", None),
        ("a.pkl", POINTER, "pickle.load(open(f'{folder}/a.pkl', 'rb'))", "only a Git LFS pointer"),
        ("a.pkl", POINTER, "pickle.load(open(os.path.join(folder, 'a.pkl'), 'rb'))", "only a Git LFS pointer"),
        ("a.jpg", picture.getvalue()[:-300], "PIL.Image.open(path).convert('L')", "cut off"),
        ("weights", POINTER, "def load(): return torch.load(path)\nload()", "only a Git LFS pointer"),
    ):
        (here / name).write_bytes(content)
        told = f"is {words}" if words else "holds only a short text"
        assert f"{name} {told}" in (run(line, path=here / name) or ""), line


@pytest.mark.parametrize(
    "cell",
    [
        "torch.load('missing.pt')",
        "numpy.load('empty.pt', no_such_option=1)",
        "torch.save(pathlib.Path(), 'b.pt'); torch.load('b.pt')",  # a whole file, which torch does not trust
        "torch.save(lambda: 1, 'b.pt')",  # which leaves a cut file
        "with open('b.pkl', 'wb') as f: pickle.dump(lambda: 1, f)",
        "with open('whole.pkl', 'rb') as f:\n    while True: pickle.load(f)",
        "json.load(open('page.html'))",
        "json.load(open('typo.json'))",
        "log = open('empty.pt'); int('x')",
        "def train(log): raise ValueError('the loss is nan')\ntrain('empty.pt')",
        "files = ['empty.pt', 'typo.json']\njson.load(open(files[1]))",
        "pandas.read_csv('good.csv', usecols=['c'])",
        "gzip.open('b.csv', 'wt').write('a'); pandas.read_csv('b.csv', compression='gzip', usecols=['c'])",
        "torch.save(torch.nn.Linear(1, 1), 'b.h5'); torch.load('b.h5')",
        "open('b.gz', 'wb').write(gzip.compress(pickle.dumps(1)))\nf = gzip.open('b.gz')\nwhile True: pickle.load(f)",
        "torch.hub.download_url_to_file('no-scheme', 'empty.pt')",
        "import logging; logging.FileHandler('empty.pt', mode='z')",
        "pandas.read_csv('good.csv')['empty.pt']",
    ],
)
@pytest.mark.full
def test_an_error_with_another_cause_gets_nothing(run, here, cell):
    write_files(here, {"empty.pt": "", "page.html": PAGE.decode(), "typo.json": "{a: 1}", "good.csv": "a,b\n1,2"})
    (here / "whole.pkl").write_bytes(pickle.dumps(1))
    assert run(cell) is None


@pytest.mark.full
def test_a_model_that_was_cloned_without_lfs(run, here):
    needs.module("transformers")
    config = "transformers.BertConfig(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, vocab_size=9)"
    run(f"import transformers; transformers.BertModel({config}).save_pretrained('clone')", fails=False)
    (here / "clone/model.safetensors").write_bytes(POINTER)
    assert "model.safetensors is only a Git LFS pointer" in run("transformers.AutoModel.from_pretrained('clone')")


@pytest.mark.parametrize(
    "cell",
    [
        "[open('pets/' + name).close() for name in os.listdir('pets')]",
        "[open(f'pets/{name}/label.txt').close() for name in sorted(os.listdir('pets'))]",
        "classes('pets')",
    ],
)
@pytest.mark.full
def test_jupyters_hidden_folder_and_the_line_that_removes_it(run, here, cell):
    write_files(here, {"pets/a.png": "", "pets/.ipynb_checkpoints/a-checkpoint.png": ""})
    library = {"__name__": "vision", "os": os}  # with torchvision's error, which names only the class
    exec("def classes(root): raise FileNotFoundError(f'No file for the classes {min(os.listdir(root))}.')", library)
    run(run(cell, classes=library["classes"]).split("`")[1], fails=False)
    assert [path.name for path in (here / "pets").iterdir()] == ["a.png"]


@pytest.mark.full
def test_the_hidden_folder_with_no_path_to_it_and_where_it_was_asked_for(run, here):
    write_files(here, {"digits/.ipynb_checkpoints/1": ""})
    assert "names that start with a dot" in run("[int(name) for name in os.listdir('digits')]")
    assert run("raise ValueError(f'no labels among {os.listdir(\"digits\")}')") is None
    assert run("os.rmdir('digits/.ipynb_checkpoints')") is None


def test_the_hidden_folder_where_an_earlier_cell_has_named_it(bare):
    kernel = bare.kernel()
    kernel.run("import nbenv, os; nbenv.setup(show=False); os.makedirs(backups := 'pets/.ipynb_checkpoints')")
    assert not kernel.attempt("open(backups + '/tpyo.ipynb')").text
    assert "rmtree" in kernel.attempt("[open('pets/' + name) for name in os.listdir('pets')]").text


@pytest.mark.stack
def test_a_file_that_only_the_cells_own_statement_names(machine):
    """This reads compiled code, which differs between Pythons."""
    (machine.cwd / "a.pkl").write_bytes(POINTER)
    kernel = machine.kernel()
    kernel.run("import json, nbenv, pathlib, pickle; nbenv.setup(show=False); folder = pathlib.Path.cwd()")
    for cell in (
        "x = pickle.load(open(folder / 'a.pkl', 'rb'))",
        "def f(path):\n    with open(path, 'rb') as file: return pickle.load(file)\nf('a.pkl')",
        "json.loads((folder / 'a.pkl').read_text())",
    ):
        assert "a.pkl is only a Git LFS pointer" in kernel.attempt(cell).text, cell
    assert not kernel.attempt("file = open('a.pkl'); pickle.loads(b'x')").text
