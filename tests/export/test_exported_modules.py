"""Modules on tensors, and policies, outside Covey."""

import json
import shutil

import gymnasium
import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from support import tensor_nodes
from torch import nn

import covey


def convolutional():
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.Dropout(), nn.Flatten(), nn.Linear(12, 3))


def test_a_module_on_tensors(tmp_path):
    nodes, job = (
        tensor_nodes([20] * 3, (2, 5)),
        covey.Job(model=convolutional(), training={"rounds": 1}),
    )
    run, x = covey.simulate(job, nodes, out=tmp_path / "run"), nodes[0][0]
    with pytest.raises(covey.UserError, match="model=module, example="):
        covey.export(tmp_path / "run", out := tmp_path / "m.onnx")
    with pytest.raises(covey.UserError, match="must be a batch"):
        covey.export(run, out, example=torch.zeros(4, 9))
    covey.export(tmp_path / "run", out, convolutional(), x[:1].double().numpy())
    (found,) = onnxruntime.InferenceSession(out).run(None, {"input": x.numpy()})
    np.testing.assert_allclose(found, run.model(x).detach(), atol=1e-5)
    state = torch.load(covey.export(run, tmp_path / "m.pt"), weights_only=True)
    torch.testing.assert_close(state, dict(run.model.state_dict()))


def test_a_module_without_its_private_layers_is_refused(tmp_path):
    job = covey.Job(model=convolutional(), training={"rounds": 1}, personal={"method": "fedper"})
    covey.simulate(job, tensor_nodes([20] * 3, (2, 5)), out=(run := tmp_path / "run"))
    copied = shutil.copy(run / "model.safetensors", tmp_path / "copied.safetensors")
    unmarked = {"covey": json.dumps({"format": 1, "kind": "module", "schema": None})}
    older = safetensors.torch.load_file(copied)  # as the first release stored it
    safetensors.torch.save_file(older, run / "model.safetensors", unmarked)
    for source in copied, run:
        with pytest.raises(covey.UserError, match="lacks the layers"):
            covey.export(source, tmp_path / "m.pt")


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_a_policy_acts_alike(tmp_path, name):
    environment = {"name": name, "agents": 3, "steps": 30, "horizon": 30, "passes": 2}
    job = covey.Job(task="reinforce", environment=environment, training={"rounds": 2})
    actor, env = covey.simulate(job, out=tmp_path / "run").model, gymnasium.make(name)
    seen = np.array([env.reset(seed=seed)[0] for seed in range(20)])
    session = onnxruntime.InferenceSession(covey.export(tmp_path / "run", tmp_path / "m.onnx"))
    feeds = {f"observation.{n}": part.copy() for n, part in enumerate(seen.T)}
    found = session.run(["action"], feeds if name == "Blackjack-v1" else {"observation": seen})[0]
    np.testing.assert_allclose(found, [actor.act(one) for one in seen], atol=1e-6)
    if name == "Pendulum-v1":
        module = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())
        module.append(nn.Linear(64, 1))
        module.load_state_dict(torch.load(covey.export(tmp_path / "run", tmp_path / "m.pt")))
        torques = 2 * module(torch.from_numpy(seen)).clamp(-1, 1)
        np.testing.assert_allclose(torques.detach(), found, atol=1e-5)
