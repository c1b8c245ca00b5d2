"""What new users do, and the remedy that each is given."""

import polars as pl
import pytest
import torch
from federating import businesses
from support import Heard, hospitals, tensor_nodes
from torch.utils.data import DataLoader, TensorDataset

import covey


@pytest.fixture
def sites(tmp_path):
    for name, table in hospitals(3).items():
        table.with_columns(patient_id=pl.int_range(pl.len())).write_csv(tmp_path / f"{name}.csv")
    return {"files": tmp_path / "*.csv", "target": "sick"}


def notices_of(job):
    covey.check(job, watcher=(heard := Heard()))
    return "\n".join(heard.notices)


def test_a_site_that_the_pattern_misses_by_its_ending_is_named(sites, tmp_path):
    assert "leaves out" not in notices_of(covey.Job(data=sites))
    hospitals(4)["h3"].write_excel(tmp_path / "h3.xlsx")
    assert "leaves out 'h3.xlsx'" in notices_of(covey.Job(data=sites))


@pytest.mark.parametrize("kind", ["linear", "trees"])
def test_a_private_job_says_that_it_leaves_out_ids(sites, kind):
    job = covey.Job(data=sites, model={"kind": kind}, privacy={"epsilon": 50.0})
    assert "named like an id: 'patient_id'" in notices_of(job)


def test_parties_whose_ids_have_other_names(tmp_path):
    tables = businesses()
    tables["bank"].write_csv(tmp_path / "bank.csv")
    tables["shop"].rename({"customer": "member"}).write_csv(tmp_path / "shop.csv")
    parties = {name: tmp_path / f"{name}.csv" for name in ("bank", "shop")}
    with pytest.raises(covey.UserError, match=r"id = \{ shop = "):
        covey.align(covey.Job(task="vertical", data={"id": "customer"}, parties=parties))


def test_mistakes_with_tensors():
    job, nodes = covey.Job(model=torch.nn.Linear(6, 3)), tensor_nodes([8, 8, 8])
    for wrong, remedy in [
        (dict(enumerate(nodes)), "nodes.values"),
        ([DataLoader(TensorDataset(*node)) for node in nodes], "Pass its `dataset`"),
    ]:
        with pytest.raises(covey.UserError, match=remedy):
            covey.simulate(job, wrong)
    with pytest.raises(covey.UserError, match="is a class"):
        covey.simulate(covey.Job(model=job.model, loss=torch.nn.CrossEntropyLoss), nodes)
    with pytest.raises(covey.UserError, match=r"run\.model\(x\)"):
        covey.predict("run", nodes[0][0])
