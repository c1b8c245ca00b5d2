"""Private jobs over loopback, and the budget that each site holds them to."""

import json

import polars as pl
import pytest
from federating import PATIENCE, Consortium, Hooked, sites_taking_turns
from support import hospitals, tensor_nodes
from torch import nn
from typer.testing import CliRunner

import covey
from covey.cli import app
from covey.runtime.deployment.attendant import Attendant
from covey.runtime.run_folder import RunFolder


@pytest.fixture(autouse=True)
def _turns():
    with sites_taking_turns():
        yield


def job_of(epsilon, rounds=2, **job):
    privacy = {"epsilon": epsilon}
    return covey.Job(data={"target": "sick"}, training={"rounds": rounds}, privacy=privacy, **job)


def budget(home, *options):
    return CliRunner().invoke(app, ["budget", str(home), *options], catch_exceptions=False).output


def spent(home):
    return json.loads(budget(home, "--json"))[0]["epsilon"]


def refusal(consortium, job, out):
    served = consortium.serve(job, out=consortium.folder / out)
    error = consortium.join("h0").exception(PATIENCE)
    assert "h0" in str(served.exception(PATIENCE))
    return str(error)


@pytest.mark.usefixtures("brief_grace")
def test_a_budget_lasts_across_jobs_and_a_damaged_one_blocks(tmp_path):
    consortium = Consortium(tmp_path, hospitals(3, 1500), "format = 1\nbudget = 10.0\n")
    home, charged = consortium.home("h0"), []
    job = job_of(8, rounds=6, model="mlp", compression={"bits": 16})
    run, joined = consortium.run(job, Hooked({1: lambda: charged.append(spent(home))}))
    assert charged == [8]
    assert run.schema.target.classes == ("no", "yes")
    assert run.summary["privacy"]["epsilon"] == 8
    assert joined["h0"].summary["own_metrics"]["auc"] > 0.7
    assert "ε = 2 of 10 is left" in budget(home)

    assert "has spent 8" in refusal(consortium, job_of(3), "second")
    assert "without privacy.epsilon" in refusal(consortium, job_of(None), "third")
    assert spent(home) == 8
    (home / "budget.db").write_bytes(b"")
    assert "damaged or lost" in refusal(consortium, job_of(1), "fourth")


class CrashError(BaseException):
    pass


def test_a_site_that_crashes_before_any_answer_leaves_has_paid_and_pays_once(tmp_path, monkeypatch):
    consortium = Consortium(tmp_path, dict(zip("abc", tensor_nodes([50] * 3), strict=True)))
    module, handle, crashes = nn.Linear(6, 3), Attendant.handle, [CrashError]

    def crashing(self, *arguments):
        reply = handle(self, *arguments)
        if reply.kind == "upload" and self._home.name == "a" and crashes:
            raise crashes.pop()
        return reply

    monkeypatch.setattr(Attendant, "handle", crashing)
    job = covey.Job(model=module, training={"rounds": 3, "lr": 0.1}, privacy={"epsilon": 2})
    served, joins = consortium.serve(job), [consortium.join(name, model=module) for name in "abc"]
    assert isinstance(joins[0].exception(PATIENCE), CrashError)
    assert spent(consortium.home("a")) == 2
    joins[0] = consortium.join("a", model=module)
    assert served.result(PATIENCE).summary["rounds"] == 3
    assert all(join.result(PATIENCE).model for join in joins)
    assert spent(consortium.home("a")) == 2


def test_a_coordinator_that_redoes_a_round_gets_the_same_noise(tmp_path, monkeypatch):
    consortium, totals = Consortium(tmp_path, hospitals(3, 1500)), []

    def crash_once(self, line):
        totals.append(self.checkpoint.arrays["weights"]["weight"].tolist())
        if len(totals) == 1:
            raise covey.StoppedError("the disk is full")
        commit(self, line)

    commit = RunFolder.commit
    monkeypatch.setattr(RunFolder, "commit", crash_once)
    served, joins = consortium.serve(job_of(8)), [*map(consortium.join, consortium.data)]
    assert all(future.exception(PATIENCE) for future in (served, *joins))
    consortium.run(job_of(8))
    assert totals[0] == totals[1] != totals[2]
    assert spent(consortium.home("h1")) == 8


def test_budget_names_a_folder_that_is_no_home(tmp_path):
    with pytest.raises(covey.UserError, match="not a site's home"):
        budget(tmp_path)


def hash_otherwise(monkeypatch):
    hashed = pl.DataFrame.hash_rows
    monkeypatch.setattr(pl.DataFrame, "hash_rows", lambda rows, seed: hashed(rows, seed + 1))


def test_a_simulation_does_not_resume_with_other_rows_held_out(tmp_path, monkeypatch):
    for name, table in hospitals(3, 500).items():
        table.write_csv(tmp_path / f"{name}.csv")
    data = {"files": tmp_path / "*.csv", "target": "sick", "classes": ["no", "yes"]}
    job = covey.Job(data=data, training={"rounds": 3}, privacy={"epsilon": 20.0})

    def crash(line):
        raise CrashError

    with pytest.raises(CrashError):
        covey.simulate(job, out=tmp_path / "run", on_round=crash)
    with monkeypatch.context() as upgraded:
        hash_otherwise(upgraded)
        with pytest.raises(covey.UserError, match="Other rows are held out"):
            covey.simulate(job, out=tmp_path / "run")
    assert covey.simulate(job, out=tmp_path / "run").summary["rounds"] == 3


@pytest.mark.usefixtures("brief_grace")
def test_a_site_does_not_resume_with_other_rows_held_out(tmp_path, monkeypatch):
    consortium, job = Consortium(tmp_path, hospitals(3, 500)), job_of(20.0, rounds=3)

    def stop():
        raise KeyboardInterrupt

    first = [
        consortium.serve(job, watcher=Hooked({1: stop})),
        *map(consortium.join, consortium.data),
    ]
    assert all(party.exception(PATIENCE) for party in first)
    hash_otherwise(monkeypatch)
    served = consortium.serve(
        job.model_copy(update={"training": job.training.model_copy(update={"deadline": 1.0})})
    )
    for site in [consortium.join(name) for name in consortium.data]:
        assert "Other rows are held out" in str(site.exception(PATIENCE))
    assert "it now holds out other rows" in str(served.exception(PATIENCE))
