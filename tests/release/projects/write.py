"""Has a release write a project on a simulated Colab, and packs it as tests/data/project-of-<version>.tar.xz.

    mkdir /tmp/release && git archive a904a40 | tar x -C /tmp/release
    python -m tests.release.projects.write 0.2 /tmp/release

It needs what the Colab tests need. Beside the project, `said.json` has what that release itself made of it.
"""

import json
import os
import sys
import tarfile
import tempfile
import textwrap
from pathlib import Path

from tests.rig import nvml
from tests.rig.envs import REPO
from tests.rig.machine import Machine

# Each runtime is a machine of its own. The mounts are private to its sandbox.
BOOT = """
import os, pathlib, uuid
pathlib.Path("/content/boot").write_text(str(uuid.uuid4()))
assert os.system("mount --bind /content/boot /proc/sys/kernel/random/boot_id") == 0
__import__("google.colab.drive").colab.drive.start_daemon("/content/drive")
"""
SETUP = "import nbenv, petnames\nenv = nbenv.setup('pets', show=False)"
CHECKPOINTS = """
for run in program.RUNS.values():
    run(env, program.STOPPED_AT)
for folder, values in program.VALUES.items():
    env.checkpoints({"values": values()}, folder=folder).save(0)
program_0_2.write_files(env)
"""
DOWNLOADS = """
import contextlib, io, zipfile
from tests.rig.web import Page, Web
web, packed, urls = Web(), io.BytesIO(), program_0_2.URLS
with zipfile.ZipFile(packed, "w") as archive:
    archive.writestr("cats/tom.txt", "meow")
os.environ["http_proxy"] = web.add("")
web.pages[urls["archive"]], web.pages[urls["signed"]] = Page(packed.getvalue()), Page(program_0_2.TABLE)
web.pages[urls["cut"]] = Page(program_0_2.LARGE, cuts=[200_000], then=Page(status=503))
for name in urls:
    with contextlib.suppress(nbenv.NbenvError):
        program_0_2.stage(env, name)
"""
SCRIPT = f"""
for ending in ("os.kill(os.getpid(), 9)", "os.abort()", "env.flush()"):
    Path("train.py").write_text("\\n".join(["import os", {SETUP!r}, ending]))
    os.system(f"{{sys.executable}} train.py")
tell(None)
"""


def write_project(machine, version):
    """Leaves five runs: a kernel's that ends, three of a script, and a kernel's whose runtime is lost in a cell."""
    imports = f"from tests.release.projects import program_0_2, program_{version.replace('.', '_')} as program"
    kernel = machine.kernel()
    for cell in (BOOT, imports, SETUP, CHECKPOINTS, DOWNLOADS):
        kernel.run(cell)
    assert kernel.value("nbenv.__version__").startswith(f"{version}.")
    kernel.attempt("1 / 0")
    kernel.run("env.flush()")
    kernel.client.shutdown()
    kernel.manager.provisioner.process.wait(60)

    machine.run(BOOT + SCRIPT)

    kernel = machine.kernel()
    for cell in (BOOT, SETUP, "env.restore_logs()"):
        kernel.run(cell)
    kernel.start("import time\ntime.sleep(3); env.sync(); os.kill(os.getpid(), 9)")
    kernel.manager.provisioner.process.wait(60)

    unbroken = f"""
        {imports}
        env = nbenv.setup("unbroken", root="/content", show=False)
        tell({{folder: run(env, program.LAST) for folder, run in program.RUNS.items()}})
    """
    runs = f"{BOOT}import subprocess\nnbenv = [sys.executable, '-m', 'nbenv', 'runs', 'pets', '--json']\n"
    report = machine.cli("--json").stdout.replace(sys.prefix, "/usr")
    return {
        "unbroken": machine.run(textwrap.dedent(unbroken)),
        "runs": machine.run(f"{runs}tell(json.loads(subprocess.check_output(nbenv)))"),
        "report": json.loads(report),
    }


def pack(folder, target, private):
    def without_owner(member):
        member.uid = member.gid = 0
        member.uname = member.gname = ""
        return member

    for path in filter(Path.is_file, folder.rglob("*")):
        assert not [words for words in private if words.encode() in path.read_bytes()], path
    with tarfile.open(target, "w:xz") as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name, filter=without_owner)


def main(version, checkout):
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder), lambda: nvml.build(folder))
        machine.site.joinpath("nbenv").symlink_to(checkout / "nbenv")  # it comes before this checkout
        machine.as_colab().with_gpus().install("petnames", "1.0")
        machine.with_files({"/var/tmp/colab": None}).with_variables(TMPDIR="/var/tmp/colab")
        try:
            said = write_project(machine, version)
        finally:
            machine.close()
        root = machine.my_drive / "Colab Notebooks"
        (root / "said.json").write_text(json.dumps(said))
        private = (folder, str(REPO), str(checkout), sys.prefix, sys.base_prefix, os.path.expanduser("~/"))
        pack(root, REPO / f"tests/data/project-of-{version}.tar.xz", private)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).resolve())
