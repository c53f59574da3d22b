"""Every outcome of mounting Drive, in a Colab-like kernel over a real FUSE mount."""

import time

import pytest

PROJECT = "/content/drive/MyDrive/Colab Notebooks/mnist"
PRELUDE = "import os, signal, nbenv\nfrom google.colab import drive\n"
SHORT_WAIT = "import nbenv._project.drive.google_drive as d; d.Drive.ANSWER_SECONDS = 3.0\n"


def start(machine):
    kernel = machine.kernel()
    kernel.run(PRELUDE)
    return kernel


def codes(kernel):
    return kernel.value("[p.code for p in env.problems if p.severity != 'info']")


def assert_fell_back(kernel, cell, code, words):
    assert kernel.value("[env.paths.project, env.paths.persistent]") == ["/content/mnist", False]
    assert codes(kernel) == [code]
    assert words in cell.stderr
    assert "Fix" in cell.stderr


def test_a_bare_setup_mounts_drive_and_says_why_first(either_stack):
    machine = either_stack.as_colab()
    kernel = start(machine)
    cell = kernel.run("env = nbenv.setup('mnist')")
    assert cell.stdout.index("mounting Google Drive, so that") < cell.stdout.index("[Colab asks for consent]")
    assert kernel.value("{k: v for k, v in vars(env.paths).items() if k != 'scratch'}") == {
        "root": "/content/drive/MyDrive/Colab Notebooks",
        "project": PROJECT,
        "data": f"{PROJECT}/data",
        "model": f"{PROJECT}/model",
        "logs": "/content/logs/mnist",
        "persistent": True,
    }
    assert (machine.my_drive / "Colab Notebooks/mnist/model").is_dir()
    assert kernel.value("[env.report.host.platform, env.report.host.frontend]") == ["colab", "colab"]
    assert codes(kernel) == []
    assert len(cell.widgets) == 1
    project_line = next(line for line in cell.text.splitlines() if line.startswith("Project"))
    assert project_line.endswith("[kept: on Google Drive]")  # with no free space, which Drive makes up

    kernel.run("env = nbenv.setup('mnist')")
    assert machine.events == ["prompt"]


def test_an_unnamed_project_gets_a_name_and_a_hint(colab):
    kernel = start(colab)
    assert "Name the project" in kernel.run("env = nbenv.setup()").html
    assert kernel.value("[env.paths.project.name, env.paths.logs]") == ["my-project", "/content/logs/my-project"]


def test_a_mount_elsewhere_is_used_without_a_prompt_also_by_a_child(colab):
    kernel = start(colab)
    kernel.run("drive.start_daemon('/content/gdrive')")
    child = kernel.run("!python -c \"import nbenv; print(nbenv.setup('other', show=False).paths.project)\"")
    assert child.stdout.strip() == "/content/gdrive/MyDrive/Colab Notebooks/other"
    kernel.run("env = nbenv.setup('mnist', root='/content/drive/MyDrive/ml')")
    assert kernel.value("[env.paths.project, env.paths.persistent]") == ["/content/gdrive/MyDrive/ml/mnist", True]
    assert colab.events == []
    assert not kernel.value("os.path.exists('/content/drive')")


def test_a_child_gets_the_same_folders_and_starts_no_log_copier(colab):
    kernel = start(colab)
    kernel.run("env = nbenv.setup('mnist', model='small')")
    script = colab.script("""
        import threading
        paths = nbenv.setup(show=False).paths
        tell([vars(paths), [thread.name for thread in threading.enumerate() if 'logs' in thread.name]])
    """)
    [(paths, threads)] = colab.told(kernel.run(f"!python {script}"))
    assert paths == kernel.value("vars(env.paths)")
    assert threads == []


def test_a_child_makes_nothing_under_a_drive_that_has_gone(colab):
    kernel = start(colab)
    kernel.run("env = nbenv.setup('mnist'); drive.take_away()")
    child = kernel.run("!python -m nbenv setup")
    assert "drive-not-mounted" in child.stdout
    assert "only from a notebook cell" in child.stdout
    assert kernel.value("os.listdir('/content/drive')") == []


def test_each_failure_to_mount_falls_back_loudly_or_raises(either_stack):
    machine = either_stack.as_colab()
    kernel = start(machine)
    for outcome, words in {
        "refused": "was not granted",
        "silent": "timed out",
        "crowded": "timed out while listing",
        "policy": "domain policy",
        "exited": "mount failed",
        "pretends": "not in the mount table",
    }.items():
        machine.answer(outcome)
        assert_fell_back(kernel, kernel.run("env = nbenv.setup('mnist', show=False)"), "drive-not-mounted", words)
        error = kernel.attempt("nbenv.setup('mnist', drive=True)").error
        assert error.startswith("NbenvError")
        assert words in error
        assert not kernel.value("os.path.exists('/content/drive')")
    machine.answer("granted")
    kernel.run("env = nbenv.setup('mnist')")
    assert kernel.value("env.paths.persistent") is True


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"TBE_EPHEM_CREDS_ADDR": ""}, "Only a runtime hosted by Colab"),
        ({"VERTEX_PRODUCT": "COLAB_ENTERPRISE"}, "Colab Enterprise cannot mount"),
    ],
)
def test_an_unsupported_runtime_is_not_asked(colab, variables, words):
    kernel = start(colab.with_variables(**variables))
    assert_fell_back(kernel, kernel.run("env = nbenv.setup('mnist', show=False)"), "drive-not-mounted", words)
    assert words in kernel.attempt("nbenv.setup('mnist', drive=True)").error
    assert colab.events == []


def test_stray_files_are_kept_and_the_fix_works(colab):
    kernel = start(colab.with_files({"/content/drive/My Drive/best.pt": "weights"}))
    assert_fell_back(kernel, kernel.run("env = nbenv.setup('mnist', show=False)"), "drive-not-mounted", "in the way")
    assert colab.events == []
    kernel.run(kernel.value("env.problems[0].fix").split("`")[1])
    kernel.run("env = nbenv.setup('mnist')")
    assert kernel.value("env.paths.persistent") is True
    assert kernel.value("open('/content/drive-local/My Drive/best.pt').read()") == "weights"


def test_nothing_is_made_under_the_unmounted_mount_point(colab):
    colab.answer("refused")
    kernel = start(colab)
    kernel.run("os.symlink('drive/MyDrive', '/content/shortcut')")
    for arguments in (
        "'mnist', root='/content/drive/MyDrive/ml'",
        "'mnist', root='/content/gdrive/My Drive/ml'",
        "'mnist', root='/content/shortcut/ml'",
        "'drive/MyDrive/mnist'",
        "'drive', drive=False",
    ):
        kernel.run(f"env = nbenv.setup({arguments}, show=False)")
        assert kernel.value("env.paths.persistent") is False
        assert codes(kernel), arguments
        assert kernel.value("[os.path.exists(f'/content/{name}') for name in ('drive', 'gdrive')]") == [False, False]


def test_a_dead_mount_is_mounted_again_once(either_stack):
    machine = either_stack.as_colab()
    kernel = start(machine)
    kernel.run("drive.start_daemon('/content/drive'); drive.signal_daemon(signal.SIGKILL)")
    assert kernel.value("[p.code for p in nbenv.report().problems if p.severity == 'error']") == ["drive-stale"]
    machine.answer("refused")
    assert_fell_back(kernel, kernel.run("env = nbenv.setup('mnist', show=False)"), "drive-stale", "has disconnected")
    assert machine.events == ["prompt"]
    assert "has disconnected" in kernel.attempt("nbenv.setup('mnist', drive=True)").error
    machine.answer("granted")
    kernel.run("env = nbenv.setup('mnist')")
    assert kernel.value("[env.paths.project, env.paths.persistent]") == [PROJECT, True]


def test_a_hung_mount_is_given_up_on(either_stack):
    machine = either_stack.as_colab()
    kernel = start(machine)
    assert (
        kernel.value("__import__('nbenv._project.drive.google_drive')._project.drive.google_drive.Drive.ANSWER_SECONDS")
        == 30
    )
    kernel.run(SHORT_WAIT + "drive.start_daemon('/content/drive'); drive.signal_daemon(signal.SIGSTOP)")
    cell = kernel.run("env = nbenv.setup('mnist', show=False)")
    assert_fell_back(kernel, cell, "drive-stale", "did not answer")
    assert "waiting up to" in cell.stdout
    assert "did not answer" in kernel.attempt("nbenv.setup('mnist', root='/content/drive/MyDrive', drive=True)").error
    assert machine.events == []


def test_a_slow_mount_is_waited_for(colab):
    kernel = start(colab)
    cell = kernel.run(
        "import threading\n"
        "drive.start_daemon('/content/drive'); drive.signal_daemon(signal.SIGSTOP)\n"
        "threading.Timer(6, drive.signal_daemon, [signal.SIGCONT]).start()\n"
        "env = nbenv.setup('mnist')"
    )
    assert "waiting up to 30 s" in cell.stdout
    assert kernel.value("env.paths.persistent") is True


@pytest.mark.parametrize("stuck_at", ["the prompt", "a hung mount"])
def test_an_interrupt_stays_an_interrupt(colab, stuck_at):
    colab.answer("unanswered")
    kernel = start(colab)
    if stuck_at == "a hung mount":
        kernel.run("drive.start_daemon('/content/drive'); drive.signal_daemon(signal.SIGSTOP)")
    request = kernel.start("nbenv.setup('mnist')", stop_on_error=False)
    time.sleep(2)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(request).error.startswith("KeyboardInterrupt")
    assert not kernel.value("os.path.exists('/content/mnist')")


def test_drive_false_neither_mounts_nor_uses_nor_warns(colab):
    kernel = start(colab)
    kernel.run("drive.start_daemon('/content/drive')")
    cell = kernel.run("env = nbenv.setup('mnist', drive=False, show=False)")
    assert (cell.stdout, cell.stderr, codes(kernel)) == ("", "", [])
    assert kernel.value("[env.paths.project, env.paths.persistent]") == ["/content/mnist", False]
    assert "drive=False" in kernel.attempt("nbenv.setup(root='/content/drive/MyDrive', drive=False)").error


def test_a_root_mounts_drive_only_if_it_is_on_it(colab):
    kernel = start(colab)
    kernel.run("env = nbenv.setup('mnist', root='/content/ml')")
    assert (colab.events, codes(kernel)) == ([], ["storage-temporary"])
    assert "not on Google Drive" in kernel.attempt("nbenv.setup(root='/content/ml', drive=True)").error
    kernel.run("env = nbenv.setup('mnist', root='/content/drive/My Drive/ml')")
    assert kernel.value("[env.paths.persistent, env.paths.logs]") == [True, "/content/logs/mnist"]
    assert (colab.my_drive / "ml/mnist/data").is_dir()


def test_a_bad_argument_comes_before_the_prompt(colab):
    kernel = start(colab)
    assert kernel.attempt("nbenv.setup('../up')").error.startswith("ValueError")
    assert "Runtime > Change runtime type" in kernel.attempt("nbenv.setup('mnist', accelerator='gpu')").error
    assert colab.events == []


def test_a_file_in_the_way_on_drive(colab):
    (colab.my_drive / "Colab Notebooks").mkdir(parents=True)
    (colab.my_drive / "Colab Notebooks/mnist").write_text("a notebook")
    kernel = start(colab)
    assert f"{PROJECT} is a file" in kernel.run("env = nbenv.setup('mnist', show=False)").stderr
    assert (codes(kernel), kernel.value("env.paths.persistent")) == (["storage-temporary"], False)
    assert f"{PROJECT} is a file" in kernel.attempt("nbenv.setup('mnist', drive=True)").error


def test_a_batch_run_does_not_wait_for_consent(colab):
    kernel = start(colab)
    assert "drive-not-mounted" in kernel.run("env = nbenv.setup('mnist')", allow_stdin=False).html
    assert colab.events == []


def test_kaggle_is_not_taken_for_colab(machine):
    kernel = start(machine.bare().as_kaggle())
    assert "kept only in a saved version" in kernel.run("env = nbenv.setup('mnist')").html
    assert kernel.value("[env.report.host.platform, env.paths.project, env.paths.persistent]") == [
        "kaggle",
        "/kaggle/working/mnist",
        None,
    ]
    assert (machine.events, codes(kernel)) == ([], [])
    assert "needs Colab" in kernel.attempt("nbenv.setup(drive=True)").error
