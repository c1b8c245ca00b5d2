"""One cell: a feature or its baseline, at one size, through one interface, in a fresh folder."""

import functools
import json
import shutil
import socket
import tempfile
from pathlib import Path
from typing import NamedTuple

import covey
from benchmarks.width import baselines, verbs
from benchmarks.width.features import FEATURES
from benchmarks.width.processes import CellError, Worker, run_together

POLICY = """format = 1
tasks = ["horizontal", "describe", "reinforce", "vertical", "transfer",
         "forecast", "baseline", "anomalies", "dispatch"]
models = ["linear", "mlp", "trees", "own_net:make"]
aggregations = ["masked", "shared", "paillier", "split", "plain"]
contributions = true
"""
EDGES = ("north", "south")


class Timed(NamedTuple):
    seconds: float | None  # None if it failed
    note: str  # what it made, or why it failed


def _feature(name, as_baseline):
    feature = FEATURES[name]
    if not as_baseline:
        return feature
    verb = feature.verb if feature.verb.network else verbs.SIMULATE
    return feature._replace(job=feature.baseline, verb=verb)


def _in_python(name, as_baseline):
    _feature(name, as_baseline).verb.python()


def _train(for_predictions):
    covey.simulate(verbs.JOB, out=verbs.TRAINED)
    if for_predictions:
        baselines.keep_logistic()


def _covey(words):
    return ["-m", "covey", *words.split()]


def _toml(value):
    return json.dumps(value, separators=(", ", " = "))


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Stopwatch:
    """Whatever several features share, be it inputs, a federation or a baseline, is made once."""

    def __init__(self, scratch, limit):
        self._scratch, self._limit, self._worker, self._timed = scratch, limit, Worker(), {}
        self._inputs, self._trained, self._federation = map(
            functools.cache, (self._write_inputs, self._train, self._federate)
        )
        self.close = self._worker.close

    def feature(self, name, size, interface, as_baseline=False):
        feature = _feature(name, as_baseline)
        words = feature.verb.network if interface == "network" else feature.verb.command
        key = (feature.inputs, feature.sites, str(feature.job), words, size, interface)
        return self._once(key, self._time_feature, name, as_baseline, size, interface)

    def baseline(self, name, size, interface):
        """A script has no network, so there it is the cold one."""
        feature = FEATURES[name]
        if not callable(feature.baseline):
            return self.feature(name, size, interface, as_baseline=True)
        warm = interface == "python"
        key = (feature.inputs, feature.sites, str(feature.job), feature.baseline, size, warm)
        return self._once(key, self._time_script, name, size, warm)

    def _once(self, key, time, *arguments):
        if key not in self._timed:
            try:
                self._timed[key] = time(*arguments)
            except CellError as error:
                self._timed[key] = Timed(None, str(error))
        return self._timed[key]

    def _time_script(self, name, size, warm):
        script = FEATURES[name].baseline
        if warm:
            return Timed(self._warm(name, False, size, script)[0], "")
        command = {"printed": ["-m", baselines.__name__, script.__name__]}
        return Timed(run_together(command, self._cell(name, False, size), self._limit), "")

    def _time_feature(self, name, as_baseline, size, interface):
        feature = _feature(name, as_baseline)
        if interface == "python":
            seconds, folder = self._warm(name, as_baseline, size, _in_python, name, as_baseline)
        elif interface == "command":
            folder = self._cell(name, as_baseline, size)
            seconds = run_together({"printed": _covey(feature.verb.command)}, folder, self._limit)
        else:
            folder = self._untrained(name, as_baseline, size)
            seconds = self._over_network(feature, folder)
        try:
            return Timed(seconds, feature.verb.proof(folder))
        except Exception as error:
            raise CellError(f"no sound result: {error!r}"[:300]) from None

    def _warm(self, name, as_baseline, size, *call):
        """The same call has been made before, at the small size."""
        if call not in self._worker.warmed:
            self._worker.call(self._cell(name, as_baseline, "small"), self._limit, *call)
            self._worker.warmed.add(call)
        folder = self._cell(name, as_baseline, size)
        return self._worker.call(folder, self._limit, *call), folder

    def _over_network(self, feature, folder):
        """From the start of all processes, enrolment included, until the last has ended."""
        job, sites = feature.job, sorted((folder / "sites").iterdir())
        topology = job.get("training.topology")
        vertical_linear = (folder / "bank.csv").exists() and "model.kind" not in job
        aided = job.get("privacy.aggregation") in ("shared", "paillier")
        aided |= vertical_linear and feature.verb != verbs.ALIGN
        options = {site.stem: f"--data sites/{site.name}" for site in sites}
        if topology == "gossip":
            options = {n: f"{own} --listen 127.0.0.1:{_free_port()}" for n, own in options.items()}
        made = self._federation(tuple(options), aided, topology == "tree")
        shutil.copytree(made, folder, dirs_exist_ok=True)
        options |= {"notary": ""} if aided else {}
        options |= {edge: f"--lead {edge}" for edge in EDGES if topology == "tree"}
        joins = {}
        for name, own in options.items():
            (folder / "homes" / name).mkdir(parents=True)
            (folder / "homes" / name / "policy.toml").write_text(POLICY)
            joins[name] = _covey(f"join {name}.invite --home homes/{name} --yes {own}")
        if feature.verb.follows_training:
            training = _covey(f"serve fed {verbs.JOB} --out {verbs.TRAINED}")
            run_together({"printed": training} | joins, folder, self._limit)
        return run_together({"printed": _covey(feature.verb.network)} | joins, folder, self._limit)

    def _federate(self, sites, aided, tree):
        folder, leaders = self._folder(), EDGES if tree else ["fed"]
        inits = [f"init {n} --host 127.0.0.1 --port {_free_port()}" for n in {"fed", *leaders}]
        members = {site: leaders[n % len(leaders)] for n, site in enumerate(sites)}
        members |= {"notary": "fed --collaborator"} if aided else {}
        members |= {edge: "fed --edge" for edge in EDGES if tree}
        invites = [f"invite {how} {name} --out {name}.invite" for name, how in members.items()]
        for step in (inits, invites):
            commands = {f"setup-{n}": _covey(words) for n, words in enumerate(step)}
            run_together(commands, folder, self._limit)
        return folder

    def _cell(self, name, as_baseline, size):
        if not _feature(name, as_baseline).verb.follows_training:
            return self._untrained(name, as_baseline, size)
        return shutil.copytree(self._trained(name, size), self._folder() / "copy", symlinks=True)

    def _train(self, name, size):
        folder = self._untrained(name, False, size)
        for_predictions = FEATURES[name].baseline is baselines.predictions
        self._worker.call(folder, self._limit, _train, for_predictions)
        return folder

    def _untrained(self, name, as_baseline, size):
        feature, folder = _feature(name, as_baseline), self._folder()
        files, lines = self._inputs(feature.inputs, size, feature.sites)
        for path in files.iterdir():
            (folder / path.name).symlink_to(path)
        text = "".join(f"{key} = {_toml(value)}\n" for key, value in (lines | feature.job).items())
        (folder / verbs.JOB).write_text(text)
        return folder

    def _write_inputs(self, inputs, size, sites):
        folder = self._folder()
        return folder, inputs.write(folder, inputs.amount(size), sites)

    def _folder(self):
        return Path(tempfile.mkdtemp(dir=self._scratch))
