"""Starts, stops and absences, with each party a real process."""

import signal
import time
from contextlib import closing

import polars as pl
import pytest
from chaos import HUB, SITES, SUM, Consortium, Point, unbroken_model
from filelock import FileLock

import covey
from covey.core.files import LOCK, holding
from covey.runtime.deployment.federation import Federation

THREE = SITES[:3]


@pytest.fixture
def three(tmp_path):
    with Consortium(tmp_path, sites=THREE) as consortium:
        yield consortium


def states(consortium, names):
    return {consortium.status(name)["state"] for name in names}


def counts(consortium):
    return [line["nodes"] for line in consortium.history()]


def test_a_site_that_dies_in_each_phase_is_named_and_rejoins_as_itself(tmp_path):
    """Under the default deadline, a round that waited for the dead site would outlast the test."""
    with Consortium(tmp_path, "module", rounds=len(SUM) + 1) as consortium:
        first = {HUB: Point("checkpoint", "after"), "h4": Point(SUM[0], "before", 1)}
        consortium.start_all(**first)
        hub = consortium[HUB]
        for round, step in enumerate([*SUM[1:], None], start=2):
            consortium.held("h4").kill()
            consortium.held(HUB)
            consortium.connect("h4", step and Point(step, "before", round))
            hub.release(step and first[HUB])
        assert consortium.codes() == {0}
        consortium.verify()
        assert hub.says("Site 'h4' dropped out: it did not answer")
        # Until its upload is in, a site's pair is left out. After that, both are counted.
        assert counts(consortium) == [4, 4, 4, 6, 6, 6]
        assert len(consortium.status(HUB)["members"]) == len(SITES)


def test_a_sum_that_needs_a_dead_site_names_it_and_later_resumes(three):
    three.start_all(coordinator=Point("checkpoint", "after", 1))
    hub = three.held(HUB)
    three["h1"].kill()
    hub.release(deadline=1.0)
    assert three.codes(HUB, "h0", "h2") == {1}
    for name in (HUB, "h0", "h2"):
        assert three[name].says("'h1'")
        assert three[name].says("it did not answer")
    assert states(three, [HUB, "h0", "h2"]) == {"stopped"}

    three.start_all()
    assert three.codes() == {0}
    assert three.verify()


def test_any_start_order_and_a_rerun_once_finished(three):
    early = three.start("h0")
    three.until(lambda: early.says("Trying again"))
    hub = three.start(HUB)
    three.until(lambda: early.says("Connected") and hub.says("Waiting for"))
    three.start("h1")
    three.start("h2")
    assert three.codes() == {0}
    assert three.verify()
    assert states(three, [HUB, *THREE]) == {"finished"}

    summary = (three.out / "summary.json").read_bytes()
    again = three.start(HUB)
    assert three.codes() == {0}
    assert again.says("has already finished")
    assert not again.says("did not confirm")
    assert (three.out / "summary.json").read_bytes() == summary
    assert three.verify()


def test_a_site_that_never_acknowledges_the_job_is_a_failure_unless_there_is_a_quorum(tmp_path):
    with Consortium(tmp_path, sites=SITES[:4]) as consortium:
        silent = consortium.start("h3", hold=Point("offer"))
        consortium.until(lambda: silent.says("Trying again"))
        hub = consortium.start(HUB, "--wait", 1, hold=Point("end"))
        consortium.until(lambda: hub.held or hub.code)
        silent.kill()
        if hub.held:
            hub.release()
        assert consortium.codes(HUB) == {1}
        assert hub.says("'h3': it did not answer within 1 s")

        # The others join while the coordinator is still waiting for the silent one.
        silent = consortium.start("h3", hold=Point("offer"))
        consortium.until(lambda: silent.says("Trying again"))
        hub = consortium.start(HUB, "--wait", 4, "--quorum", 3, hold=Point("offer", "after"))
        consortium.held(HUB)
        silent.kill()
        for name in THREE:
            consortium.connect(name)
        hub.release()
        assert consortium.codes(HUB, *THREE) == {0}
        assert hub.says("goes on without 'h3': it did not answer")
        assert counts(consortium) == [3, 3, 3]


def test_a_coordinator_killed_in_round_3_of_6_resumes_with_every_site(tmp_path):
    unbroken = unbroken_model(tmp_path / "unbroken", "module", rounds=6)
    with Consortium(tmp_path, "module", rounds=6) as consortium:
        consortium.start_all(coordinator=Point("mask", "after", 3))
        consortium.held(HUB).kill()
        assert len(consortium.history()) == 2
        consortium["h5"].kill()
        hub = consortium.start(HUB, patient=True)
        consortium.until(lambda: hub.says("Listening"))
        consortium.start("h5")
        assert consortium.codes() == {0}
        assert hub.says("after round 2")
        assert consortium.verify(unbroken)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_cancelling_stops_sites_that_are_training(tmp_path, number):
    """The training would take days."""
    with Consortium(tmp_path, "mlp", THREE, epochs=10**8) as consortium:
        consortium.start_all(**dict.fromkeys(THREE, Point("training")))
        for name in THREE:
            consortium.held(name).release()
        assert consortium.status("h0").items() >= {"state": "running", "round": 1}.items()
        consortium[HUB].signal(number)
        assert 0 not in consortium.codes()
        assert all(consortium[name].says("Run cancelled") for name in THREE)
        assert states(consortium, [HUB, *THREE]) == {"cancelled"}


def test_a_round_stops_at_its_deadline_for_a_site_that_is_only_slow(three):
    three.start_all(coordinator=Point("checkpoint", "after", 1), h1=Point("masked", "before", 2))
    hub = three.held(HUB)
    hub.release(Point("end"), deadline=1.0)
    three.held(HUB)
    three["h1"].kill()
    hub.release()
    assert three.codes(HUB) == {1}
    assert hub.reported("began").count(["masked", 2]) <= 2
    assert hub.says("Too few sites are left")
    assert hub.says("'h1'")
    assert len(three.history()) == 1


def test_a_site_that_missed_the_model_gets_it_later_though_its_data_has_grown(three):
    three.start_all(h1=Point("end"))
    three.held("h1").kill()
    assert three.codes(HUB, "h0", "h2") == {0}
    assert three[HUB].says("'h1' did not confirm getting the model")

    grow(three.table("h1"))
    site = three.start("h1")
    three.until(lambda: site.says("Trying again"))
    three.start(HUB, patient=True)
    assert three.codes() == {0}
    assert three.verify()


def test_a_site_killed_just_after_storing_the_model_finishes_without_a_coordinator(three):
    three.start_all(h1=Point("end", "after"))
    three.held("h1").kill()
    assert three.codes(HUB, "h0", "h2") == {0}
    assert three.status("h1")["state"] == "finished"

    site = three.start("h1")
    assert three.codes() == {0}
    assert site.says("The run has finished")
    assert three.verify()

    site = three.start("h1")  # now it is for the next job
    three.until(lambda: site.says("Trying again"))


def grow(path):
    table = pl.read_csv(path)
    pl.concat([table, table.head(1)]).write_csv(path)


def test_a_site_whose_data_changed_refuses_until_it_is_restored(three):
    three.start_all(coordinator=Point("checkpoint", "after", 1))
    hub, original = three.held(HUB), three.table("h1").read_bytes()
    three["h1"].kill()
    grow(three.table("h1"))
    site = three.connect("h1")
    hub.release(Point("masked", "after", 2))
    three.held(HUB)
    assert three.codes("h1") == {2}
    hub.release(deadline=1.0)
    assert 0 not in three.codes()
    assert site.says("This site's data has changed")
    assert hub.says("site 'h1': its data changed during the run")

    three.table("h1").write_bytes(original)
    three.start_all()
    assert three.codes() == {0}
    assert three.verify()


def test_sites_stay_for_a_second_job(three):
    sites = [three.start(name, "--stay") for name in THREE]
    for rounds in (1, 2):
        three.write_job(rounds=rounds)
        three.out = three.out.with_name(f"run{rounds}")
        three.start(HUB)
        assert three.codes(HUB) == {0}
        assert all(three.models(HUB)[0] in three.models(name) for name in THREE)
    assert [len(set(three.models(name))) for name in THREE] == [2, 2, 2]
    assert [site.code for site in sites] == [None] * 3


def test_a_run_that_died_in_round_1_starts_afresh_from_other_initial_weights(tmp_path):
    with Consortium(tmp_path, "module", THREE) as consortium:
        consortium.start_all(coordinator=Point("mask", "after", 1))
        consortium.held(HUB).kill()
        consortium.start(HUB, 1)  # the seed of its module
        assert consortium.codes() == {0}
        assert consortium.verify()


def test_a_site_revoked_before_round_1_does_not_hold_up_the_run(tmp_path):
    with Consortium(tmp_path, sites=SITES[:4]) as consortium:
        consortium.start_all(h3=Point("roster"))
        consortium.held("h3").kill()
        with closing(Federation(consortium.home(HUB))) as federation:
            federation.revoke("h3")
        assert consortium.codes(HUB, *THREE) == {1}
        assert consortium[HUB].says("'h3': it is no longer a member")

        consortium.sites = THREE
        consortium.start_all()
        assert consortium.codes(HUB, *THREE) == {0}
        assert consortium.verify()


def test_a_glance_at_the_status_does_not_lock_a_party_out(tmp_path, monkeypatch):
    glance, pause = FileLock(tmp_path / LOCK, thread_local=False), time.sleep
    glance.acquire()
    monkeypatch.setattr(time, "sleep", lambda seconds: glance.release() or pause(seconds))
    with holding(tmp_path):
        assert not glance.is_locked


def test_heart_over_four_sites_gives_the_simulators_model(tmp_path, shared_data):
    table = pl.read_csv(shared_data / "heart" / "fed_heart_disease.csv", infer_schema_length=None)
    tables = table.filter(split="train").drop("split", "line").partition_by("center", as_dict=True)
    with Consortium(tmp_path, sites=[str(name) for (name,) in tables]) as consortium:
        for (name,), rows in tables.items():
            rows.drop("center").write_csv(consortium.table(name))
        consortium.job.write_text('[data]\nfiles = "*.csv"\ntarget = "disease"\n')
        consortium.start_all()
        assert consortium.codes() == {0}
        consortium.verify_sums()
        covey.simulate(consortium.job, out=tmp_path / "simulated")
        simulated = (tmp_path / "simulated" / "model.safetensors").read_bytes()
        assert len(consortium.sites) == 4
        for name in (HUB, *consortium.sites):
            assert consortium.models(name) == [simulated]
