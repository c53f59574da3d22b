import base64
import json
import re
from xml.etree import ElementTree

import pytest

import nbenv
from tests.rig import needs, parts
from tests.rig.browser import write_notebook
from tests.ui.long_run import SIX_HOURS

pytestmark = pytest.mark.stack

START = "import nbenv, threading, time\nd = nbenv.dashboard(interval=0.1)\nd"
THREADS = "[thread.name for thread in threading.enumerate()].count('nbenv-monitor')"


def started(machine):
    kernel = machine.kernel()
    [kernel.view] = kernel.run(START).widgets
    return kernel


def test_it_follows_the_gpu_during_a_busy_cell_and_prints_nothing(either_stack):
    kernel = started(either_stack.with_gpus("util=11"))
    assert "<b>11%</b>" in kernel.widget_html(kernel.view)
    models = len(kernel.models)
    request = kernel.start("import os\nwhile not os.path.exists('stop'): pass")
    either_stack.with_gpus("util=93;temp=71;err.nvmlDeviceGetPowerUsage=999")
    kernel.wait_until(lambda: "<b>93%</b>" in kernel.widget_html(kernel.view))
    either_stack.with_gpus("util=5;temp=70;err.nvmlDeviceGetPowerUsage=999")
    kernel.wait_until(lambda: "<b>5%</b>" in kernel.widget_html(kernel.view))
    (either_stack.cwd / "stop").touch()
    cell = kernel.finish(request)
    assert (cell.stdout, cell.stderr, cell.displays, len(kernel.models)) == ("", "", [], models)
    html = kernel.widget_html(kernel.view)
    assert all(words in html for words in ("peak 93%", "peak 71 °C", "<b>–</b>", "Live · last reading"))
    first, last = kernel.value("[d.history()[0], d.history()[-1]]")
    assert (first["gpu0_power"], last["gpu0_power"], last["gpu0_memory_used"]) == (27, None, 1 << 30)


def test_one_sampler_however_many_views_and_each_way_of_ending_it(either_stack):
    kernel = started(either_stack)
    kernel.run("%load_ext nbenv\n%nbenv dashboard --interval 0.2\ndisplay(nbenv.dashboard())\nenv = nbenv.setup()")
    kernel.click("Go live")
    assert kernel.value(THREADS) == 1
    kernel.run("d.stop(); d.stop()")
    assert kernel.value(THREADS) == 1
    assert "Stopped" in kernel.widget_html(kernel.view)
    kernel.click("Stop live")
    assert kernel.value(f"[{THREADS}, len(d.history()) > 0]") == [0, True]
    for ending in ("d.close()", "%unload_ext nbenv", None):
        [view] = kernel.run(START).widgets
        assert kernel.value(THREADS) == 1
        kernel.run(ending) if ending else kernel.send("comm_close", {"comm_id": view, "data": {}})
        assert kernel.value(THREADS) == 0


def test_the_panel_samples_only_while_it_is_live(machine):
    kernel = machine.with_gpus().kernel()
    [panel] = kernel.run("import nbenv, threading\nenv = nbenv.setup()").widgets
    assert kernel.value(THREADS) == 0
    kernel.click("Go live")
    machine.with_gpus("util=77")
    kernel.wait_until(lambda: "<b>77%</b>" in kernel.widget_html(panel))
    kernel.run("env = nbenv.setup()")
    assert kernel.value(THREADS) == 0
    assert panel not in kernel.models


def test_the_doctors_verdict_is_not_drawn_over(machine):
    kernel = machine.bare().kernel()
    [panel] = kernel.run("import nbenv, threading\nenv = nbenv.setup()").widgets
    kernel.click("Go live")
    kernel.click("Doctor")
    assert kernel.value(THREADS) == 0
    assert "no framework to try" in kernel.widget_html(panel)


def test_pause_and_refresh(either_stack):
    kernel = started(either_stack)
    kernel.click("Pause")
    count = kernel.value("[time.sleep(0.7), len(d.history())][1]")
    kernel.click("Refresh")
    assert kernel.value("[time.sleep(0.5), len(d.history())][1]") == count + 1
    assert "Paused · last reading" in kernel.widget_html(kernel.view)
    kernel.click("Resume")
    kernel.wait_until(lambda: kernel.value("len(d.history())") > count + 3)


def test_each_dashboard_is_its_own_whatever_the_panel_does(machine):
    kernel = machine.with_gpus("util=99").kernel()
    kernel.run("import nbenv, time\nenv = nbenv.setup()")
    kernel.click("Go live")
    kernel.run("slow = nbenv.dashboard(interval=3600); time.sleep(2.5)")
    assert kernel.value("len(slow.history())") <= 2
    kernel.run("slow.stop()")
    machine.with_gpus("util=10")
    [view] = kernel.run("d = nbenv.dashboard(interval=0.1); d").widgets
    assert "peak 10%" in kernel.widget_html(view)
    assert kernel.value("d.history()[0]['energy']") == 0
    kernel.click("Stop")
    first, second = (kernel.value("[time.sleep(1.2), len(d.history())][1]") for _ in range(2))
    assert first == second
    assert "Stopped" in kernel.widget_html(view)


def test_the_energy_leaves_a_pause_out(machine):
    kernel = started(machine.with_gpus("energy_mj=1000000"))
    for button, joules in (("Pause", 5000), ("Refresh", 6000), ("Refresh", 7000), ("Resume", 7000)):
        kernel.click(button)
        machine.with_gpus(f"energy_mj={joules}000")
    count = kernel.value("len(d.history())")
    kernel.wait_until(lambda: kernel.value("len(d.history())") > count + 2)
    machine.with_gpus("energy_mj=7030000")
    kernel.wait_until(lambda: kernel.value("d.history()[-1]['energy']") > 0)
    assert kernel.value("d.history()[-1]['energy']") == pytest.approx(30)


def test_asking_for_it_again_changes_nothing_and_the_magic_hands_over_the_history(either_stack):
    kernel = either_stack.kernel()
    assert "no dashboard" in kernel.attempt("%load_ext nbenv\n%nbenv dashboard stop").stderr
    [view] = kernel.run("import nbenv, time\n%nbenv dashboard --interval 0.1\ntime.sleep(0.5)").widgets
    kernel.click("Pause")
    count = kernel.value("[time.sleep(0.7), len(nbenv.dashboard().history())][1]")
    assert kernel.value("[time.sleep(1.2), len(nbenv.dashboard().history())][1]") == count
    assert "Paused" in kernel.widget_html(view)
    assert f"{count} readings" in kernel.run("%nbenv dashboard stop").text
    assert kernel.value(
        "sorted({row['cell'] for row in get_ipython().run_line_magic('nbenv', 'dashboard stop')} - {None})"
    ) == [2]
    assert "Stopped" in kernel.widget_html(view)


def test_it_follows_the_project_to_another_disk_and_names_it(machine):
    kernel = started(machine.with_files({"/disk": None}))
    kernel.run("import os; os.system('mount -t tmpfs -o size=900m none /disk'); nbenv.setup('p', root='/disk')")
    kernel.wait_until(lambda: all(words in kernel.widget_html(kernel.view) for words in ("of 900 MiB", "/disk/p")))


def test_a_card_that_recovers_gets_its_name_and_a_hung_one_costs_no_more_threads(machine):
    kernel = started(machine.with_gpus("err.nvmlDeviceGetHandleByIndex_v2=15"))
    assert "unknown" in kernel.widget_html(kernel.view)
    machine.with_gpus("reasons=32")
    kernel.wait_until(lambda: all(w in kernel.widget_html(kernel.view) for w in ("Tesla T4", "slowed down by heat")))
    machine.with_gpus("hang.nvmlDeviceGetUtilizationRates=-1;hang.nvmlDeviceGetPowerUsage=-1")
    again = "[d.stop(), d := nbenv.dashboard(), time.sleep(1), d.stop(), time.sleep(0.6), threading.active_count()][-1]"
    assert (
        kernel.value(again) >= max(kernel.value(again) for _ in range(2)) - 1
    )  # the record's own round may be under way


def test_the_picture_is_brought_up_to_date_and_marks_cells_errors_and_saves(either_stack):
    kernel = either_stack.kernel()
    kernel.run("import nbenv, time; env = nbenv.setup(show=False)")
    cell = kernel.run(START)
    kernel.attempt("env.checkpoints({'a': [1]}).save(7); time.sleep(1); '<b>x</b>' / 0")
    kernel.run("d.stop()")
    picture, _ = cell.displays
    svg = base64.b64decode(re.search('base64,([^"]*)', picture["text/html"])[1]).decode()
    assert {"[3]", "◆", "✕", "CPU", "RAM"} <= set(ElementTree.fromstring(svg).itertext())
    live = kernel.widget_html(cell.widgets[0])
    assert "Checkpoint 7 was saved" in live
    assert "<title>[3] env.checkpoints(" in live
    assert "<b>x</b>" not in live + svg


def test_a_long_runs_timeline_is_redrawn_less_often_than_the_tiles_but_at_once_for_an_error(machine):
    kernel = machine.kernel()
    kernel.run(SIX_HOURS)
    [view] = kernel.run(START).widgets
    kernel.run("""if True:
        d._opened -= 600; d._refresh(); drawn = []
        for part in (d._tiles, d._timeline):
            part.observe(lambda change: drawn.append(change.owner), "value")
        while len(drawn) < 20: time.sleep(0.1)
        redraws = drawn.count(d._timeline)
    """)
    assert kernel.value("redraws") == 0
    kernel.run("d._series.pause(); d._draw_timeline()")
    kernel.attempt("misspelt_name")
    kernel.run("d._series.sample()")
    kernel.wait_until(lambda: "misspelt_name" in kernel.widget_html(view))


def test_on_colab_it_also_refreshes_after_each_cell(colab):
    kernel = colab.kernel()
    kernel.run("import nbenv, time; d = nbenv.dashboard(interval=3600); time.sleep(1)")
    first, second = (kernel.value("len(d.history())") for _ in range(2))
    assert second == first + 1


def test_a_hung_or_slow_reading_stops_no_other(machine):
    kernel = started(machine.with_gpus("gpus=2"))
    machine.with_gpus(
        "gpus=2;hang.nvmlDeviceGetTemperatureV.0=-1;hang.nvmlDeviceGetTemperature.0=-1;hang.nvmlDeviceGetPowerUsage.1=800;util=66;power_mw=5000"
    )
    kernel.wait_until(lambda: kernel.value("[row['gpu1_power'] for row in d.history()].count(5)") > 1)
    last = kernel.value("d.history()[-1]")
    assert [last[key] for key in ("gpu0_temperature", "gpu0_percent", "gpu1_temperature")] == [None, 66, 45]
    assert kernel.value("[thread.name for thread in threading.enumerate()].count('nbenv-probe')") <= 10


def test_it_never_keeps_python_alive(machine):
    kernel = started(machine.with_gpus("hang.nvmlDeviceGetUtilizationRates=-1"))
    # Not a shutdown request: on a busy machine ipykernel 7.4 can deadlock over one, even with nothing loaded.
    kernel.start("exit()")
    assert kernel.manager.provisioner.process.wait(60) == 0


def test_children_count_and_shared_memory_counts_once(machine):
    needs.linux()
    kernel = started(machine)
    kernel.run("""
import multiprocessing, nbenv._record.sampling.sampler, psutil, statistics
nbenv._record.sampling.sampler._LONGEST_REST = 0
def work():
    d.stop()  # a fork must not be able to disturb its parent's dashboard
    while True: pass
def counts_the_workers():
    # Against the time that they really got, which on a busy machine is little.
    def clocks(): return time.monotonic(), time.process_time(), sum(psutil.Process(w.pid).cpu_times().user for w in workers)
    first, before = len(d.history()), clocks(); time.sleep(2)
    seconds, own, theirs = (now - then for now, then in zip(clocks(), before))
    percent = statistics.mean([row["cpu_own_percent"] or 0 for row in d.history()[first:]] or [0])
    return percent / 100 * nbenv.report().cpu.usable_cores * seconds > own + theirs / 2
while not (alone := d.history()[-1])["ram_own"]: time.sleep(0.1)
shared = bytearray(b"x") * (400 << 20)
workers = [multiprocessing.get_context("fork").Process(target=work, daemon=True) for _ in range(3)]
for worker in workers: worker.start()
""")
    try:
        kernel.wait_until(lambda: kernel.value("(d.history()[-1]['ram_own'] or 0) - alone['ram_own']") > 380 << 20)
        kernel.wait_until(lambda: kernel.value("counts_the_workers()"))
        assert kernel.value("max(row['ram_own'] or 0 for row in d.history()) - alone['ram_own']") < 600 << 20
        assert kernel.value(THREADS) == 1
        assert "Live" in kernel.widget_html(kernel.view)
    finally:
        kernel.run("for worker in workers: worker.kill()")


def test_processes_are_not_named_where_pids_cannot_be_trusted(machine):
    kernel = started(machine.with_gpus("pid=1;pid_mib=777").with_files())
    assert "777 MiB" not in kernel.widget_html(kernel.view)
    kernel = machine.kernel()
    kernel.run(
        "import nbenv._machine.hardware.nvidia as n, os; n._FIRST_PID_NAMESPACE = os.readlink('/proc/self/ns/pid')"
    )
    assert "bash (1) 777 MiB" in kernel.widget_html(kernel.run(START).widgets[0])


@pytest.mark.full
def test_a_framework_is_read_once_started_and_history_suits_pandas(machine):
    for module in ("jax", "mlx", "pandas"):
        needs.module(module)
    kernel = started(machine)
    kernel.run("import jax, sys; time.sleep(0.5)")
    assert not kernel.value("jax._src.xla_bridge.backends_are_initialized()")
    kernel.run("nbenv.setup(framework='mlx'); import mlx.core as mx; held = mx.ones(1 << 20) + 1; mx.eval(held)")
    kernel.wait_until(lambda: (kernel.value("d.history()[-1].get('mlx_allocated')") or 0) >= 4 << 20)
    kernel.run("import pandas; frame = pandas.DataFrame(d.history())")
    assert kernel.value("[{frame[column].dtype.kind for column in frame} <= set('Mif'), frame.time.dtype.kind]") == [
        True,
        "M",
    ]
    assert kernel.value("[bool(frame.mlx_allocated.isna()[0]), frame.time.is_monotonic_increasing]") == [True, True]


@pytest.mark.full
def test_a_tpu_is_read_through_real_tpu_info(machine):
    """The stand-in for libtpu's metrics service listens inside the sandbox, which has only a loopback network."""
    needs.module("tpu_info")
    service = machine.script("""
        import grpc
        from concurrent.futures import ThreadPoolExecutor
        from tpu_info.proto import tpu_metric_service_pb2 as messages, tpu_metric_service_pb2_grpc as stubs

        class Service(stubs.RuntimeMetricServiceServicer):
            def GetRuntimeMetric(self, request, context):
                response = messages.MetricResponse()
                for chip in range(2):
                    metric = response.metric.metrics.add()
                    metric.attribute.value.int_attr = chip
                    if "dutycycle" in request.metric_name: metric.gauge.as_double = 80.0 + chip
                    else: metric.gauge.as_int = (16 if "total" in request.metric_name else 3 + chip) << 30
                return response

        server = grpc.server(ThreadPoolExecutor(2))
        stubs.add_RuntimeMetricServiceServicer_to_server(Service(), server)
        server.add_secure_port("localhost:8431", grpc.local_server_credentials())
        server.start(); server.wait_for_termination()
    """)
    kernel = started(machine.with_files(parts.tpus(2)))
    assert kernel.value("d.history()[-1]['tpu0_percent']") is None
    kernel.run(f"import psutil, subprocess, sys; service = subprocess.Popen([sys.executable, {str(service)!r}])")
    kernel.wait_until(lambda: kernel.value("d.history()[-1]['tpu1_percent']") == 81, seconds=90)
    assert kernel.value("[d.history()[-1]['tpu1_memory_used'], 'grpc' in sys.modules]") == [4 << 30, False]
    assert kernel.value("[d.stop(), [child.pid for child in psutil.Process().children()] == [service.pid]][1]")


@pytest.mark.parametrize("interval", [0, -1, float("nan"), float("inf")])
def test_a_bad_interval(interval):
    with pytest.raises(ValueError, match="positive, finite"):
        nbenv.dashboard(interval=interval)


def test_outside_a_notebook():
    with pytest.raises(nbenv.NbenvError, match="needs a notebook"):
        nbenv.dashboard()


@pytest.mark.full
def test_a_batch_run_keeps_the_whole_timeline(machine):
    cells = ("import nbenv, time\nnbenv.dashboard(interval=0.2)", "time.sleep(1.5)", "time.sleep(0.3)  # the last")
    write_notebook(notebook := machine.cwd / "a.ipynb", *cells)
    done = machine.process("-m", "nbconvert", "--execute", "--inplace", "a.ipynb")
    assert done.returncode == 0, done.stderr
    [output] = json.loads(notebook.read_text())["cells"][0]["outputs"]
    html = "".join(output["data"]["text/html"])
    assert "time.sleep(1.5)" in html
    assert "time.sleep(0.3)" in html
    assert "still running" not in html


def test_the_timeline_has_the_fullest_gpu_and_not_the_largest(machine):
    gpus = "gpus=2;name.0=A100;mem_total_mib.0=81920;mem_used_mib.0=20480;mem_used_mib.1=15000"
    kernel = machine.with_gpus(gpus).kernel()
    kernel.run("import nbenv, time\nenv = nbenv.setup(show=False)")
    kernel.run("time.sleep(2.5)")
    [view] = kernel.run("nbenv.dashboard()").widgets
    picture = re.search('base64,(.*?)"', kernel.run("env.runs()[-1]").html)[1]
    for drawn in (kernel.widget_html(view), base64.b64decode(picture).decode()):
        assert re.search("GPU memory</tspan> peak 14.6 GiB</text><text [^>]*>limit 15.0 GiB<", drawn)


def test_a_cell_and_the_timeline_mean_the_same_by_the_fullest_gpu(machine):
    machine.with_gpus("gpus=8;mem_total_mib=40960;mem_used_mib=35840;mem_total_mib.7=15360;mem_used_mib.7=15000")
    kernel = machine.kernel()
    kernel.run("import nbenv, time\nenv = nbenv.setup(show=False)")
    kernel.run("while not nbenv._session.current_session().record.cell_watcher.timeline.points: time.sleep(0.1)")
    assert kernel.value("env.cells()[1].gpu_memory_peak") == 15000 << 20
    [view] = kernel.run("nbenv.dashboard()").widgets
    assert "GPU memory</tspan> peak 14.6 GiB" in kernel.widget_html(view)


def slow_dashboard(machine):
    kernel = machine.kernel()
    shown = kernel.run("import nbenv, time\nd = nbenv.dashboard(interval=30)\ndisplay(d); time.sleep(0.5)")
    return kernel, shown


@pytest.mark.parametrize("cell", ["time.sleep(0.2); d.stop()", "%%capture\ntime.sleep(0.2); d.stop()"])
def test_the_cell_that_stops_it_gets_its_figures(either_stack, cell):
    kernel, shown = slow_dashboard(either_stack)
    kernel.run(cell)
    for html in (shown.html, kernel.widget_html(shown.widgets[0])):
        assert "still running" not in html
        assert re.search(r'd\.stop\(\)</span></td><td data-title="Time".*?\d ms.*?\d MiB', html)
    before = shown.html
    kernel.attempt("1 / 0")
    assert shown.html == before


def test_a_failing_cell_is_in_the_picture_before_the_next_reading(either_stack):
    kernel, shown = slow_dashboard(either_stack)
    kernel.attempt("1 / 0")
    assert "1 / 0" in shown.html


def test_a_cell_between_pause_and_stop_is_in_the_picture(machine):
    kernel, shown = slow_dashboard(machine)
    kernel.click("Pause")
    kernel.run("time.sleep(0.3)")
    kernel.click("Stop")
    assert ">time.sleep(0.3)<" in shown.html
