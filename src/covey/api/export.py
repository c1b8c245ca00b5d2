"""Writes a finished run's model for use without Covey."""

import json
from pathlib import Path
from typing import Any

from covey.api.energy.refusals import refuse_energy_run
from covey.api.run import Run
from covey.api.tables import importable
from covey.core.errors import UserError
from covey.core.files import write_atomically
from covey.core.sections import PRIVATE_LAYERS
from covey.core.task import Watcher
from covey.data.text import Notice
from covey.learn.agents import actor
from covey.learn.table_model import MODEL_FILE, OWN_MODELS, TableModel, describe, read_saved
from covey.report.logs import LogWatcher
from covey.runtime.run_folder import CHECKPOINT, JOB

ENDINGS = (".onnx", ".pt", ".safetensors")
VERTICAL = (
    "This is one party's part of a vertical model. It predicts only together with the other "
    "parties, by `covey predict`, so there is nothing whole to export."
)
INCOMPLETE = (
    "This model lacks the layers that each site kept to itself. Export a site's own model: from "
    f"its own run folder or, in a simulated run on tables, from the folder {OWN_MODELS}/."
)


def export(
    run: Run | str | Path,
    out: str | Path,
    model: Any = None,
    example: Any = None,
    *,
    watcher: Watcher | None = None,
) -> Path:
    """Writes ONNX (.onnx) with the preprocessing, or a plain state_dict (.pt or .safetensors).

    For ONNX, a job whose model was a Python object needs `model`, one with the same layers. On
    tensors, it needs `example` too, a batch of inputs. On tables, `example` is a table that spells
    out categories which differential privacy left known only by hash.
    """
    out, notice = Path(out), (watcher or LogWatcher()).notice
    if (ending := out.suffix.lower()) not in ENDINGS or out.is_dir():
        raise UserError(f"--out must name a file that ends in one of {', '.join(ENDINGS)}.")
    if model is not None and not hasattr(model, "state_dict"):
        raise UserError("`model` must be a torch.nn.Module with the job's layers.")
    _spare(out)
    refuse_energy_run(run if isinstance(run, Run) else Path(run), "export")
    saved, model = _of_run(run, model) if isinstance(run, Run) else (_of_files(Path(run)), model)
    described = describe(saved, str(run))
    if "part" in described or "partial" in described:
        raise UserError(VERTICAL if "part" in described else INCOMPLETE)
    with importable(str(described.get("kind"))):
        if ending == ".onnx":
            content = _onnx(saved, described, str(run), model, example, notice)
        else:
            content = _state(saved, described, str(run), model, ending, notice)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, content)
    return out


def _onnx(
    saved: bytes, described: dict[str, Any], source: str, model: Any, example: Any, notice: Notice
) -> bytes:
    if described.get("kind") == actor.KIND:
        from covey.learn.export.policy import policy_onnx

        return policy_onnx(actor.Actor.parse(saved, source))
    if described.get("schema"):
        from covey.learn.export.tables import table_onnx

        if not isinstance(example, str | Path | None):
            raise UserError("For a model on tables, `example` is the path of a table.")
        table = Path(example) if example else None
        return table_onnx(TableModel.parse(saved, source), model, table, notice)
    if model is None or example is None:
        raise UserError(
            "This model is Python code, which a run never stores. Export a state_dict (.pt) or, "
            "in Python: covey.export(run, out, model=module, example=batch_of_inputs)."
        )
    from covey.learn import modules, networks
    from covey.learn.export.traced import module_onnx

    networks.load_state(module := modules.adopt(model), saved)
    return module_onnx(module, example)


def _state(
    saved: bytes, described: dict[str, Any], source: str, model: Any, ending: str, notice: Notice
) -> bytes:
    from covey.learn.export import states

    if described.get("kind") == actor.KIND:
        state = states.policy_state(actor.Actor.parse(saved, source))
    elif described.get("schema"):
        state = states.table_state(TableModel.parse(saved, source), model)
        notice("A state_dict takes columns that are already scaled and encoded; .onnx does that.")
    else:
        state = states.stored_state(saved, model)
    return states.state_file(state, ending)


def _of_files(path: Path) -> bytes:
    """An older model on tensors does not say that it lacks private layers. Its run's job does."""
    saved, job = read_saved(path), (path if path.is_dir() else path.parent) / JOB
    if (path.is_dir() or path.name == MODEL_FILE) and job.is_file():
        try:
            method = json.loads(job.read_bytes())["settings"]["personal"]["method"]
        except (ValueError, KeyError, TypeError):
            return saved
        if method in PRIVATE_LAYERS:
            raise UserError(INCOMPLETE)
    return saved


def _of_run(run: Run, model: Any) -> tuple[bytes, Any]:
    """Its model as it would be saved, and the module for it."""
    if isinstance(run.model, actor.Actor | TableModel):
        return run.model.saved, model
    if "personal" in run.summary or not hasattr(run.model, "state_dict"):
        raise UserError(
            "Give this run an `out` folder, and export from that folder or a file in it."
        )
    from covey.learn.networks import save_state

    return save_state(run.model, "module", run.schema), run.model


def _spare(out: Path) -> None:
    """Covey's own models and checkpoints are never replaced, and the input is one of those."""
    try:
        read_saved(out)
    except UserError:
        if not (out.name == CHECKPOINT and out.exists()):
            return
    raise UserError(f"--out would overwrite {out}, a run's own file. Choose another name.")
