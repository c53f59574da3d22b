from pathlib import Path
from types import SimpleNamespace

import pytest

from nbenv._machine.hosts.frontends import detect_frontend
from nbenv._machine.hosts.platforms import LOCAL, detect_platform
from nbenv._machine.mounts import read_mounts
from nbenv._project.survey import judge
from tests.rig import needs
from tests.rig.machine import COLAB_VARIABLES
from tests.rig.tree import TreeSystem, write_files

COLAB_FILE, SAGEMAKER_FILE = "/var/colab/hostname", "/opt/ml/metadata/resource-metadata.json"


@pytest.mark.parametrize(
    ("platform", "variables", "file"),
    [
        ("local", {}, None),
        ("local", {**COLAB_VARIABLES, "CODESPACES": "false", "KAGGLE_KERNEL_RUN_TYPE": ""}, "/kaggle/input"),
        ("colab", COLAB_VARIABLES, COLAB_FILE),
        ("kaggle", {**COLAB_VARIABLES, "KAGGLE_KERNEL_RUN_TYPE": "Batch"}, COLAB_FILE),
        ("colab-enterprise", {"VERTEX_PRODUCT": "COLAB_ENTERPRISE"}, COLAB_FILE),
        ("vertex-workbench", {"VERTEX_PRODUCT": "WORKBENCH_INSTANCE"}, None),
        ("sagemaker-studio", {"SAGEMAKER_APP_TYPE": "JupyterLab"}, SAGEMAKER_FILE),
        ("sagemaker-studio-lab", {"HOME": "/home/studio-lab-user"}, SAGEMAKER_FILE),
        ("sagemaker", {}, SAGEMAKER_FILE),
        ("databricks", {"DATABRICKS_RUNTIME_VERSION": "16.4"}, None),
        ("databricks", {}, "/databricks/DBR_VERSION"),
        ("azure-ml", {}, "/mnt/azmnt/.nbvm"),
        ("paperspace", {"PAPERSPACE_NOTEBOOK_REPO_ID": "r"}, None),
        ("lightning", {"LIGHTNING_CLOUD_PROJECT_ID": "p", "LIGHTNING_CLUSTER_ID": "c"}, None),
        ("local", {"LIGHTNING_CLOUD_PROJECT_ID": "p"}, None),
        ("deepnote", {"DEEPNOTE_PROJECT_ID": "p"}, None),
        ("runpod", {"RUNPOD_POD_ID": "p"}, None),
        ("binder", {"BINDER_REPO_URL": "r", "JUPYTERHUB_USER": "u"}, None),
        ("codespaces", {"CODESPACES": "true"}, None),
        ("slurm", {"SLURM_JOB_ID": "1", "JUPYTERHUB_USER": "u"}, None),
        ("jupyterhub", {"JUPYTERHUB_USER": "u"}, None),
    ],
)
def test_platforms(tmp_path, platform, variables, file):
    write_files(tmp_path, {file: ""} if file else {})
    assert detect_platform(TreeSystem(tmp_path, variables)).name == platform


@pytest.mark.parametrize(
    ("shell_class", "has_kernel", "variables", "frontend", "shows"),
    [
        ("SpyderShell", True, {}, "spyder", "text"),
        ("PyDevTerminalInteractiveShell", False, {}, "pycharm", "text"),
        ("DatabricksShell", True, {}, "databricks", "widget"),
        ("ZMQInteractiveShell", True, {"JPY_SESSION_NAME": "a-jvsc-1.ipynb"}, "vscode", "widget"),
        ("ZMQInteractiveShell", True, {"KAGGLE_KERNEL_RUN_TYPE": "Batch"}, "batch", "html"),
        ("ZMQInteractiveShell", True, {"VOILA_PREHEAT": "True"}, "voila", "widget"),
        (None, False, {"PYCHARM_HOSTED": "1"}, "pycharm", "text"),
        (None, False, {"JPY_PARENT_PID": "1"}, "script", "text"),
    ],
)
def test_front_ends_that_cannot_be_run_here(tmp_path, shell_class, has_kernel, variables, frontend, shows):
    attributes = {"user_ns": {}, "kernel": SimpleNamespace() if has_kernel else None}
    shell = shell_class and type(shell_class, (), attributes)()
    found = detect_frontend(TreeSystem(tmp_path, variables), shell, LOCAL)
    assert (found.name, found.shows) == (frontend, shows)


def test_front_ends_in_a_real_kernel(either_stack):
    kernel = either_stack.kernel()
    ask = "import nbenv; print(nbenv.report().host.frontend)"
    assert kernel.run(ask).stdout == "jupyter\n"
    assert kernel.run(ask, allow_stdin=False).stdout == "batch\n"
    assert kernel.run("__vsc_ipynb_file__ = 'a.ipynb'\n" + ask).stdout == "vscode\n"


def test_a_forked_worker_is_no_notebook(either_stack):
    needs.linux()
    kernel = either_stack.kernel()
    kernel.run(
        "import multiprocessing, nbenv\n"
        "def frontend(): return nbenv.report().host.frontend\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool: forked = pool.apply(frontend)"
    )
    assert kernel.value("forked") == "script"


def test_terminal_ipython_gets_text_once(machine):
    done = machine.process(
        "-m", "IPython", "--HistoryManager.enabled=False", "-c", "import nbenv; nbenv.setup('mnist')"
    )
    assert done.stdout.count("nbenv: mnist · IPython") == 1
    assert "<div" not in done.stdout


@pytest.mark.full
def test_marimo_gets_html(machine):
    needs.module("marimo")
    (machine.cwd / "notebook.py").write_text(
        "import marimo\napp = marimo.App()\n\n@app.cell\ndef _():\n    import nbenv\n"
        "    env = nbenv.setup('mnist')\n    open('frontend', 'w').write(env.report.host.frontend)\n    "
        "pass\n    return\n"
    )
    done = (
        machine.with_files()
        .with_variables(MARIMO_SKIP_UPDATE_CHECK="1")
        .process("-m", "marimo", "export", "html", "notebook.py", "-o", "out.html")
    )
    assert done.returncode == 0, done.stderr
    assert (machine.cwd / "frontend").read_text() == "marimo"
    assert "tex2jax_ignore mathjax_ignore" in (machine.cwd / "out.html").read_text()


MOUNTS = "/dev/a / ext4 rw 0 0\nx /mnt/in\\040ram tmpfs rw 0 0\nx /net nfs4 rw 0 0\nx /bucket fuse.gcsfuse rw 0 0\n"


def is_kept(path, root, variables, mounts):
    needs.linux()
    write_files(root, {"/proc/self/mounts": mounts})
    system = TreeSystem(root, variables)
    return judge(Path(path), detect_platform(system), read_mounts(system), system)[0]


@pytest.mark.parametrize(
    ("variables", "path", "persistent"),
    [
        ({}, "/srv/ml", True),
        ({}, "/mnt/in ram/ml", False),
        ({}, "/mnt/in ramp", True),
        ({}, "/net/ml", True),
        ({}, "/bucket/ml", None),
        ({}, "/tmp/ml", None),
        ({"container": "podman"}, "/srv/ml", None),
        ({"container": "podman"}, "/net/ml", True),
        ({"SLURM_JOB_ID": "1"}, "/scratch/ml", None),
        ({"SLURM_JOB_ID": "1"}, "/net/ml", True),
        ({"CODESPACES": "true", "container": "docker"}, "/workspaces/ml", True),
        ({"CODESPACES": "true"}, "/workspaces-old/ml", False),
        ({"DEEPNOTE_PROJECT_ID": "p"}, "/work/ml", True),
        ({"BINDER_REPO_URL": "r"}, "/srv/ml", False),
    ],
)
def test_whether_a_folder_is_kept(tmp_path, variables, path, persistent):
    assert is_kept(path, tmp_path, variables, MOUNTS) is persistent


@pytest.mark.parametrize(
    ("volume", "persistent"), [("", False), ("x /workspace xfs rw 0 0", None), ("x /workspace nfs4 rw 0 0", True)]
)
def test_runpods_workspace_is_as_safe_as_what_is_mounted_there(tmp_path, volume, persistent):
    assert is_kept("/workspace/ml", tmp_path, {"RUNPOD_POD_ID": "p"}, MOUNTS + volume) is persistent


@pytest.mark.parametrize(
    ("variable", "words"), [("RUNPOD_POD_ID", "Give the pod a volume"), ("DATABRICKS_RUNTIME_VERSION", "/<volume>'")]
)
def test_the_fix_asks_for_a_volume_where_the_kept_folder_alone_is_not_enough(machine, variable, words):
    machine.with_files().with_variables(**{variable: "1"})
    assert words in machine.problems("root='/workspace'")["storage-temporary"]["fix"]


def test_a_project_outside_the_kept_folder_is_warned_about(machine):
    machine.with_files({SAGEMAKER_FILE: "{}"})
    problem = machine.problems("root='/home/ec2-user/ml'")["storage-temporary"]
    assert "/home/ec2-user/ml" in problem["message"]
    assert "root='/home/ec2-user/SageMaker'" in problem["fix"]
    assert "storage-temporary" not in machine.problems("root='/home/ec2-user/SageMaker'")


def test_a_model_folder_that_links_to_memory_is_not_called_kept(machine):
    assert (
        machine.with_files({SAGEMAKER_FILE: "{}", "/home/ec2-user/SageMaker": None}).run("""
        os.symlink("/dev/shm", "/home/ec2-user/SageMaker/model")
        tell(nbenv.setup(root="/home/ec2-user/SageMaker").paths.persistent)
    """)
        is False
    )
