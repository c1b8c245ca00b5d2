"""Processes that are stopped, with all that they started, when they fail or run out of time."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class CellError(Exception):
    pass


def _stop(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run_together(commands, folder, limit):
    """Seconds until all have ended. `commands` has Python's arguments, by the name of a log."""
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    how = {"cwd": folder, "env": os.environ | {"PYTHONPATH": path}, "start_new_session": True}
    with ThreadPoolExecutor(len(commands)) as waiters, contextlib.ExitStack() as stack:
        started, ends = time.perf_counter(), {}
        for name, arguments in commands.items():
            log = stack.enter_context((folder / f"{name}.txt").open("w"))
            command = [sys.executable, *arguments]
            process = subprocess.Popen(command, stdout=log, stderr=log, **how)
            stack.callback(_stop, process)
            ends[waiters.submit(process.wait)] = name
        try:
            for end in as_completed(ends, limit):
                if end.result():
                    said = " ".join((folder / f"{ends[end]}.txt").read_text().split())
                    raise CellError(f"status {end.result()}: …{said[-300:]}")
        except TimeoutError:
            raise CellError(f"over {limit:g} s") from None
        return time.perf_counter() - started


class Worker:
    """One Python that stays warm between calls. After a timeout, the next call starts another."""

    def __init__(self):
        self._process, self.warmed = None, set()

    def call(self, folder, limit, function, *arguments):
        """Seconds that `function` took in `folder`."""
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_work, args=[theirs])
            self._process.start()
            theirs.close()
            self._pipe.recv()
        self._pipe.send((folder, function, arguments))
        try:
            if not self._pipe.poll(limit):
                raise TimeoutError(f"over {limit:g} s")
            result = self._pipe.recv()
        except (TimeoutError, EOFError) as error:
            self.close()
            raise CellError(str(error) or "its process died") from None
        if isinstance(result, str):
            raise CellError(result)
        return result

    def close(self):
        if self._process:
            _stop(self._process)
            self._process.join()
        self._process, self.warmed = None, set()


def _work(pipe):
    os.setsid()
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    pipe.send("ready")
    while True:
        folder, function, arguments = pipe.recv()
        os.chdir(folder)
        started = time.perf_counter()
        try:
            function(*arguments)
            pipe.send(time.perf_counter() - started)
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {error}"[:300])
