"""A run that needs a revoked member stops at once. The deadline, 600 s, would outlast each test."""

import re
from contextlib import closing

import pytest
from federating import PATIENCE, Consortium, Hooked, businesses
from support import hospitals, table_job

import covey
from covey.runtime.deployment import coordinator
from covey.runtime.deployment.federation import Federation


@pytest.fixture(autouse=True)
def prompt(monkeypatch, brief_grace):
    monkeypatch.setattr(coordinator, "UPKEEP_SECONDS", 0.05)


def revoking(consortium, name, joins, fed="fed"):
    """A watcher that revokes the member after round 1, and waits until it has been told."""

    def revoke():
        with closing(Federation(consortium.folder / fed)) as federation:
            federation.revoke(name)
        assert "was revoked" in str(joins.pop(name).exception(PATIENCE))

    return Hooked({1: revoke})


@pytest.mark.parametrize(
    ("aggregation", "member"), [("masked", "h1"), ("plain", "h1"), ("shared", "notary")]
)
def test_a_sum_that_needs_a_revoked_member_stops_and_tells_all_why(tmp_path, aggregation, member):
    tables, aides = hospitals(3), ["notary"] * (aggregation == "shared")
    consortium = Consortium(tmp_path, tables, f'aggregations = ["{aggregation}"]', aides)
    job = table_job(tmp_path, tables, privacy={"aggregation": aggregation})
    joins = {name: consortium.join(name) for name in (*tables, *aides)}
    errors = [
        consortium.serve(job, watcher=revoking(consortium, member, joins)).exception(PATIENCE)
    ]
    errors += [join.exception(PATIENCE) for join in joins.values()]
    for error in errors:
        assert isinstance(error, covey.StoppedError)
        assert f"without '{member}', whose membership was revoked" in str(error)
    again = consortium.serve(job)
    joins = [consortium.join(name) for name in joins]
    assert all("was revoked" in str(party.exception(PATIENCE)) for party in (again, *joins))


def test_a_vertical_job_stops_for_a_revoked_host(tmp_path):
    bank, shop, _ = businesses().values()
    bank.write_csv(tmp_path / "bank.csv")
    consortium = Consortium(tmp_path, {"shop": shop})
    parties = {name: tmp_path / f"{name}.csv" for name in ("bank", "shop")}
    data = {"id": "customer", "target": "late"}
    job = covey.Job(task="vertical", data=data, parties=parties, model="trees")
    watcher = revoking(consortium, "shop", {"shop": consortium.join("shop")})
    error = consortium.serve(job, watcher=watcher).exception(PATIENCE)
    assert "without 'shop', whose membership was revoked" in str(error)


def test_a_tree_stops_for_a_revoked_edge(tmp_path):
    consortium = Consortium(tmp_path, tables := hospitals(3), edge="north")
    joins = {name: consortium.join(name, wait=2) for name in tables}
    joins["north"] = consortium.join("north", lead=tmp_path / "north-fed")
    job = table_job(tmp_path, tables, training={"topology": "tree"})
    error = consortium.serve(job, watcher=revoking(consortium, "north", joins)).exception(PATIENCE)
    assert isinstance(error, covey.StoppedError)
    assert re.search("'north'.* was revoked.*Start a new run", str(error))


def test_an_edge_stops_for_a_site_that_it_has_revoked(tmp_path):
    consortium = Consortium(tmp_path, tables := hospitals(3), edge="north")
    joins = {name: consortium.join(name) for name in tables}
    joins["north"] = consortium.join("north", lead=tmp_path / "north-fed")
    job = table_job(tmp_path, tables, training={"topology": "tree"})
    served = consortium.serve(job, watcher=revoking(consortium, "h1", joins, "north-fed"))
    for party in (served, joins["north"], joins["h0"], joins["h2"]):
        assert "'h1': it was revoked" in str(party.exception(PATIENCE))
