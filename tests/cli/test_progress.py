"""Progress in a pipe, a terminal and a notebook, and Ctrl-C in a deployment."""

import builtins
import io
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from threading import Event
from types import SimpleNamespace
from unittest import mock

import pytest
from federating import PATIENCE, Consortium, until
from rich.console import Console
from support import hospitals, table_job

import covey
from covey.report import progress
from covey.report.terminal import Terminal
from covey.runtime.deployment.attendant import Attendant
from covey.runtime.run_folder import CHECKPOINT

MARKUP = "[bold]x[/nothing] :cat:"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, sleep=time.sleep)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(progress, "time", clock)
    monkeypatch.setattr(progress, "TICK", 0.005)
    return clock


@pytest.mark.parametrize("drawn", [False, True])
def test_long_work_shows_its_time_left_and_short_work_nothing(clock, drawn):
    screen = io.StringIO()
    bars = progress.Progress(Console(file=screen, force_terminal=drawn, _environ={}))
    bars.report("long", MARKUP, 10, 50)  # as when a run resumes
    clock.now += 20
    bars.report("short", "short", 0, 2)
    bars.report("long", MARKUP, 20, 50)
    until(lambda: "60 s left" in screen.getvalue())
    bars.rest()
    assert MARKUP in screen.getvalue()
    assert "short" not in screen.getvalue()
    assert ("\x1b" in screen.getvalue()) == drawn


def test_names_stay_text_in_the_terminal(capsys):
    terminal = Terminal()
    terminal.table([MARKUP], [[MARKUP]])
    for tell in (terminal.say, terminal.notice, terminal.inform):
        tell(MARKUP + "\x1b[2J")
    said = "".join(capsys.readouterr())
    assert (said.count(MARKUP), "\x1b" in said) == (5, False)


def test_a_call_in_a_notebook_shows_its_rounds_without_widgets(tmp_path, monkeypatch):
    ipython, kernel = mock.Mock(), type("ZMQInteractiveShell", (), {})
    monkeypatch.setattr(builtins, "get_ipython", kernel, raising=False)  # how Rich finds out
    for name, module in ("IPython", ipython), ("IPython.display", ipython), ("ipywidgets", None):
        monkeypatch.setitem(sys.modules, name, module)
    covey.simulate(table_job(tmp_path, hospitals()))
    shown = [*ipython.display.call_args_list, *ipython.display.return_value.update.call_args_list]
    bars = [call.args[0] for call in shown if not call.kwargs.get("raw")]
    assert any("round 1 " in bar._repr_mimebundle_([], [])["text/plain"] for bar in bars)
    assert shown[-1] == mock.call({"text/plain": ""}, raw=True)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no signal for one process")
def test_ctrl_c_in_serve_and_join_says_how_to_resume_and_loses_nothing(tmp_path):
    sites = Consortium(tmp_path, hospitals(3))
    (job := tmp_path / "job.toml").write_text(
        '[data]\nfiles = "h?.csv"\ntarget = "sick"\n'
        '[model]\nkind = "trees"\ndepth = 1\n[training]\nrounds = 3\n'
    )
    begun, released, handle = (tmp_path / "run" / CHECKPOINT).exists, Event(), Attendant.handle

    def held_up(*arguments):
        """This process's sites keep the second round from ending."""
        assert not begun() or released.wait(PATIENCE)
        return handle(*arguments)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Attendant, "handle", held_up))

        def start(*arguments):
            command = [sys.executable, "-m", "covey", *arguments]
            process = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def stop(process):
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=PATIENCE)[1]
            assert (process.returncode, "Traceback" in said) == (130, False)
            return said

        serving = start("serve", "fed", "job.toml")
        joining = start("join", "h0.invite", "--data", "h0.csv", "--home", "homes/h0", "--yes")
        others = [sites.join(name) for name in ("h1", "h2")]
        until(begun)
        assert "Run this again with --home homes/h0" in stop(joining)
        released.set()
        assert "Run the same command again to resume" in stop(serving)
    assert all(isinstance(site.exception(PATIENCE), covey.StoppedError) for site in others)
    assert sites.run(job)[0].metrics == covey.simulate(job, out=tmp_path / "whole").metrics
    models = {(tmp_path / run / "model.safetensors").read_bytes() for run in ("run", "whole")}
    assert len(models) == 1
