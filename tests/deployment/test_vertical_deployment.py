import shutil
import subprocess
import sys
from unittest import mock

import polars as pl
import pytest
import torch
from federating import PATIENCE, Consortium, Hooked, businesses, in_background
from polars.testing import assert_frame_equal

import covey
from covey.core.errors import StoppedError, UserError
from covey.core.wire import decode
from covey.runtime.deployment.attendant import Attendant
from covey.runtime.policy import default_policy

TREES = {"model": {"kind": "trees"}}
MLP = {"model": {"kind": "mlp", "hidden": [8]}}
SECRET = "Mrs Secret"


class Killed(BaseException):
    """Nothing catches it, so the party says no last word."""


class Venture(Consortium):
    """A bank that serves, with its hosts and, for a linear model, a notary."""

    def __init__(self, folder, hosts=("shop",), data=(), **settings):
        tables, self.hosts = businesses(), hosts
        self.files = {party: folder / f"{party}.csv" for party in ("bank", *hosts)}
        self.job = covey.Job(
            **{"task": "vertical", "training": {"rounds": 3}} | settings,
            data={"id": "customer", "target": "late", **dict(data)},
            parties=dict.fromkeys(hosts, folder / "absent.csv") | {"bank": self.files["bank"]},
        )
        helpers = ["notary"] * (self.job.kind == "linear")
        super().__init__(folder, {host: tables[host] for host in hosts}, collaborators=helpers)
        tables["bank"].write_csv(self.files["bank"])
        self.members = [*hosts, *helpers]

    def train(self, yes=True, **watchers):
        """Futures, by party."""
        served = self.serve(self.job, watcher=watchers.get("bank"))
        joins = {
            name: self.join(name, yes=yes, watcher=watchers.get(name)) for name in self.members
        }
        return {"bank": served} | joins

    def ask(self, verb, *arguments, **options):
        """The label holder's result, and each host's."""
        served = in_background(verb, *arguments, federation=self.fed, wait=PATIENCE)
        return results({"bank": served} | {name: self.join(name, **options) for name in self.hosts})

    def predict(self, **options):
        own = {"bank": self.files["bank"]}
        return self.ask(covey.predict, self.folder / "run", own, **options)

    def simulate(self):
        job = self.job.model_copy(update={"parties": self.files})
        return covey.simulate(job, out=self.folder / "simulated")

    def assert_as_simulated(self, run):
        simulated = self.simulate()
        assert run.metrics["loss"] == pytest.approx(simulated.metrics["loss"], abs=1e-3)
        assert [line["round"] for line in run.history] == [s["round"] for s in simulated.history]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """A party that has left is not coming back on the same connection."""
    monkeypatch.setattr("covey.runtime.network.switchboard.GRACE", 0.2)


@pytest.fixture(autouse=True)
def one_label_key(monkeypatch):
    """So that a deployed run and a simulated one randomise the labels alike."""
    monkeypatch.setattr("covey.vertical.draws.new_secret", lambda: bytes(32))


def results(futures):
    return {name: future.result(PATIENCE) for name, future in futures.items()}


def failures(futures):
    return {name: future.exception(PATIENCE) for name, future in futures.items()}


def killing(victim, kind, count=1):
    """The member dies once it has done the work of that request, and before it answers."""
    handle, seen = Attendant.handle, []

    def dying(self, run, data, superseded):
        if self._home.name == victim and decode(data).kind == kind:
            seen.append(kind)
            if len(seen) == count:
                if kind != "end":
                    handle(self, run, data, superseded)
                raise Killed
        return handle(self, run, data, superseded)

    return mock.patch.object(Attendant, "handle", dying)


@pytest.mark.parametrize(
    "settings",
    [
        {"hosts": ("shop", "telco")},
        {"privacy": {"aggregation": "paillier"}, "training": {"rounds": 2}},
        {"hosts": ("shop", "telco"), **TREES},
        MLP,
    ],
    ids=["shared", "paillier", "trees", "mlp"],
)
def test_a_deployed_model_and_its_predictions_are_the_simulators(tmp_path, settings):
    venture = Venture(tmp_path, **settings)
    ended = results(venture.train())
    venture.assert_as_simulated(ended["bank"])
    predicted, expected = venture.predict(), covey.predict(tmp_path / "simulated", venture.files)
    assert_frame_equal(
        predicted["bank"].drop("prediction"), expected.drop("prediction"), abs_tol=1e-3
    )
    assert not (tmp_path / "run" / "parties").exists()
    for host in venture.hosts:
        assert (ended[host].folder / "model.safetensors").exists()
        assert not {"metrics", "alone"} & set(ended[host].summary)
        assert {p.name for p in predicted[host].folder.iterdir()} == {"offer.bin", "summary.json"}


def test_a_transfers_model_ends_at_the_party_with_no_labels(tmp_path):
    venture = Venture(tmp_path, task="transfer")
    ended = results(venture.train())
    venture.assert_as_simulated(ended["bank"])
    assert not (tmp_path / "run" / "model.safetensors").exists()
    runs = (ended["shop"].folder, tmp_path / "simulated")
    predictions = (covey.predict(run, venture.files["shop"]).drop("prediction") for run in runs)
    assert_frame_equal(*predictions, abs_tol=1e-3)


def test_each_party_gets_the_common_ids_as_its_own_file_orders_them(tmp_path):
    venture = Venture(tmp_path)
    aligned = venture.ask(covey.align, venture.job)
    bank, shop, _ = (table.select("customer") for table in businesses().values())
    assert_frame_equal(
        aligned["bank"], bank.filter(pl.col("customer").is_in(shop["customer"].implode()))
    )
    theirs = pl.read_csv(aligned["shop"].folder / "common-ids.csv")
    assert_frame_equal(theirs, shop.filter(pl.col("customer").is_in(bank["customer"].implode())))


@pytest.mark.parametrize("asked_for", [True, False])
def test_a_host_brings_its_own_module_where_the_job_asks_for_one(tmp_path, asked_for):
    encoders = {"shop": "module"} if asked_for else {}
    venture, heard = Venture(tmp_path, model={"kind": "mlp", "encoders": encoders}), Hooked()
    served = venture.serve(venture.job)
    venture.join("shop", model=torch.nn.Linear(3, 2), watcher=heard).result(PATIENCE)
    served.result(PATIENCE)
    assert ("`model=` is not used" in heard) != asked_for
    assert len(venture.predict(model=torch.nn.Linear(3, 2))["bank"])


@pytest.mark.parametrize(
    ("victim", "kind", "count"),
    [
        ("shop", "roster", 1),
        ("shop", "letters", 2),
        ("notary", "letters", 2),
        ("shop", "end", 1),
    ],
)
def test_a_member_that_dies_and_joins_again_changes_nothing(tmp_path, victim, kind, count):
    venture = Venture(tmp_path)
    with killing(victim, kind, count):
        futures = venture.train()
        assert isinstance(futures[victim].exception(PATIENCE), Killed)
        ended = results(futures | {victim: venture.join(victim)})
    venture.assert_as_simulated(ended["bank"])
    assert (ended["shop"].folder / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("settings", "round"), [({}, 2), ({"task": "transfer"}, 5), (TREES, 3), (MLP, 2)]
)
def test_a_host_that_dies_a_round_ahead_of_the_label_holder_goes_back(tmp_path, settings, round):
    def die():
        raise Killed

    venture = Venture(tmp_path, **settings)
    futures = venture.train(shop=Hooked({round: die}))
    assert isinstance(futures["shop"].exception(PATIENCE), Killed)
    run = results(futures | {"shop": venture.join("shop")})["bank"]
    venture.assert_as_simulated(run)
    assert results({"bank": venture.serve(venture.job)})["bank"].summary == run.summary


def test_a_cancelled_run_stops_every_party_and_resumes(tmp_path):
    def cancel():
        raise KeyboardInterrupt

    venture = Venture(tmp_path)
    errors = failures(venture.train(bank=Hooked({2: cancel})))
    assert all("cancelled" in str(errors[name]) for name in venture.members)
    venture.assert_as_simulated(results(venture.train())["bank"])


def test_a_label_holder_whose_process_is_killed_resumes(tmp_path):
    venture = Venture(tmp_path, privacy={"label_epsilon": "off"}, **TREES)
    (tmp_path / "job.json").write_text(venture.job.model_dump_json(exclude_defaults=True))
    script = (
        "import os, covey\n"
        "class Dying(covey.Watcher):\n"
        "    def round(self, line, most): os.kill(os.getpid(), 9)\n"
        "job = covey.Job.model_validate_json(open('job.json').read())\n"
        "covey.serve('fed', job, out='run', watcher=Dying())"
    )
    joined = venture.join("shop")
    died = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, timeout=PATIENCE)
    assert died.returncode == -9
    venture.assert_as_simulated(
        results({"bank": venture.serve(venture.job), "shop": joined})["bank"]
    )


@pytest.mark.parametrize(
    ("settings", "old", "new", "refused"),
    [
        (TREES, '"vertical", ', "", "task = 'vertical'"),
        (TREES, ', "trees"', "", "model.kind = 'trees'"),
        (TREES, "min_leaf = 50", "min_leaf = 51", "privacy.min_leaf = 50"),
        (TREES, "# targets", "targets", "data.target = 'late'"),
        ({}, '"shared", ', "", "privacy.aggregation = 'shared'"),
        ({}, "# peers", "peers", "site 'notary'"),
        ({"model": {"kind": "mlp", "encoders": {"shop": "a:b"}}}, "", "", "shop = 'a:b'"),
    ],
)
def test_a_policy_refuses_before_data_is_read(tmp_path, settings, old, new, refused):
    venture = Venture(tmp_path, **settings)
    venture.set_policy("shop", default_policy(None).replace(old, new))
    venture.files["shop"].write_bytes(b"")  # reading it would give another error
    if "peers" not in new:  # it could arrive after the end, and dial on in vain
        venture.members = ["shop"]
    errors = failures(venture.train())
    assert refused in str(errors["shop"])
    assert refused in str(errors["bank"])
    assert "--quorum" not in str(errors["bank"])


def test_a_declined_job_reads_no_data(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("builtins.input", lambda prompt: "n")
    venture = Venture(tmp_path, **TREES)
    venture.files["shop"].write_bytes(b"")
    assert "its operator declined" in str(failures(venture.train(yes=False))["bank"])
    assert "'bank' holds the labels" in capsys.readouterr().out


@pytest.mark.parametrize("column", ["customer", "number"])
@pytest.mark.parametrize("faulty", ["bank", "shop"])
def test_a_fault_in_a_file_is_quoted_only_at_home_and_can_be_mended(tmp_path, faulty, column):
    venture = Venture(tmp_path, **TREES)
    table = pl.read_csv(path := venture.files[faulty], infer_schema=False)
    name = table.columns[column == "number"]
    table.with_columns(table[name].clone().scatter([0, 1], SECRET)).write_csv(path)
    if (faulty, column) == ("bank", "customer"):  # it is found before anyone is asked
        errors = failures({"bank": venture.serve(venture.job)})
    else:
        errors = failures(venture.train())
    assert SECRET.lower() in str(errors.pop(faulty)).lower()
    for error in errors.values():
        assert isinstance(error, StoppedError)
        assert "secret" not in str(error).lower()
    table.write_csv(path)
    results(venture.train())


def test_a_host_refuses_a_misspelt_name_of_its_own_column(tmp_path):
    errors = failures(Venture(tmp_path, data={"ignore": ["shop.spent"]}, **TREES).train())
    assert "Did you mean 'spend'" in str(errors["shop"])
    assert "spend" not in str(errors["bank"])


def test_a_host_without_its_part_cannot_predict(tmp_path):
    venture = Venture(tmp_path, **MLP)
    shutil.rmtree(results(venture.train())["shop"].folder)
    with pytest.raises(StoppedError, match="it has no part of that model"):
        venture.predict()


def test_serving_names_what_the_federation_lacks(tmp_path):
    venture = Venture(tmp_path, **TREES)
    job, bank = venture.job, venture.files["bank"]
    for change, options, words in [
        ({"model": covey.Model()}, {}, "needs a collaborator"),
        ({"parties": {"bank": bank, "shops": "x"}}, {}, "Did you mean 'shop'"),
        ({"data": covey.Data(id="customer", target="lates")}, {}, "Did you mean 'late'"),
        ({}, {"quorum": 1}, "needs every party"),
    ]:
        with pytest.raises(UserError, match=words):
            venture.serve(job.model_copy(update=change), **options).result(PATIENCE)


def test_a_host_says_how_its_file_is_saved(tmp_path):
    venture = Venture(tmp_path, **TREES)
    file = venture.files["shop"]
    table = pl.read_csv(file).select("customer", сумма=pl.int_range(pl.len()) * 7 % 900 + 1000)
    table.write_csv(file)
    simulated = venture.simulate()
    grouped = pl.col("сумма").cast(pl.String).str.replace("^1", "1.")
    file.write_bytes(table.with_columns(grouped).write_csv(separator=";").encode("cp1251"))
    saved = {"decimal": ",", "encoding": "cp1251"}
    futures = {"bank": venture.serve(venture.job), "shop": venture.join("shop", **saved)}
    assert results(futures)["bank"].metrics == pytest.approx(simulated.metrics)
    assert len(venture.predict(**saved)["bank"])
