"""A simulation under `torchrun`, on loopback."""

import os
import subprocess
import sys

import safetensors.torch
import torch
from chaos import forks
from federating import PATIENCE, free_port, until
from ranking import simulate_as_rank, variables
from support import hospitals

import covey

JOB = """
[data]
files = "*.csv"
target = "sick"
[model]
kind = "mlp"
[training]
rounds = 40
cohort = 18
algorithm = "scaffold"
[compression]
bits = 12
[simulation]
dropout = 0.1
"""


def ranks(folder):
    port = free_port()
    command = [sys.executable, "-m", "covey", "simulate", "job.toml", "--out", "spread"]
    return [
        subprocess.Popen(
            command, cwd=folder, env=os.environ | variables(rank, port), stdout=subprocess.PIPE
        )
        for rank in range(2)
    ]


def test_two_ranks_that_are_killed_resume_to_the_model_of_one_process(tmp_path):
    for name, table in hospitals(24, rows=20).items():
        table[:50].write_csv(tmp_path / f"{name}.csv")
    (tmp_path / "job.toml").write_text(JOB)
    port, runs = free_port(), [(tmp_path / "job.toml", None, tmp_path / "spread")]
    killed = [forks.Process(target=simulate_as_rank, args=(rank, port, runs)) for rank in range(2)]
    for process in killed:
        process.start()
    until((tmp_path / "spread" / "checkpoint.safetensors").exists)
    for process in killed:
        process.kill()
        process.join()
    assert not (tmp_path / "spread" / "summary.json").exists()
    resumed = ranks(tmp_path)
    first, second = (process.communicate(timeout=PATIENCE)[0] for process in resumed)
    assert [process.returncode for process in resumed] == [0, 0]
    assert b"Trained on" in first
    assert not second
    covey.simulate(tmp_path / "job.toml", out=tmp_path / "alone")
    spread, alone = (
        safetensors.torch.load_file(tmp_path / run / "model.safetensors")
        for run in ("spread", "alone")
    )
    torch.testing.assert_close(spread, alone, rtol=0, atol=1e-6)
