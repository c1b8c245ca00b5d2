"""A job as it is offered to sites: settings and weights. A model travels by name, never as code."""

from typing import Any

import numpy as np

from covey.core.errors import UserError, require
from covey.core.job import Job
from covey.core.wire import Message, parsed


def make_offer(job: Job, attached: bytes) -> Message:
    """`attached` is a safetensors file: the model to start from, or a module's frozen tensors."""
    return Message("offer", job.settings(), {"attached": np.frombuffer(attached, np.uint8)})


class _Named:
    """Passes for a module or a loss by its name alone."""

    state_dict = None

    def __init__(self, name: object) -> None:
        self._name = str(name)

    def __repr__(self) -> str:
        return self._name

    def __call__(self) -> None:
        raise NotImplementedError


def stand_ins(offer: Message) -> tuple[Any, Any]:
    """A collaborator's model and loss: it runs neither, but must arrive at the job's digest."""
    return _Named(offer.header.get("model")), _Named(offer.header.get("loss"))


def read_offer(offer: Message, model: Any, loss: Any) -> tuple[Job, bytes]:
    """`model` and `loss` are the site's own, for a job that was built from Python objects."""
    settings, own = dict(offer.header), {"model": model, "loss": loss}
    for name in own:
        if isinstance(wanted := settings.get(name), str):
            if own[name] is None:
                raise UserError(
                    f"The job's {name} is a Python object. "
                    f"Join from Python, passing `{name}=` one like this:\n{wanted[:2000]}",
                    public=f"it has no such {name}",
                )
            settings[name] = own[name]
    job = parsed(Job, settings)
    for name in own:
        if (wanted := offer.header.get(name)) != job.settings().get(name):
            raise UserError(
                f"This site's {name} is not the job's, which is:\n{str(wanted)[:2000]}",
                public=f"its {name} is not the job's",
            )
    require(
        job.settings() == offer.header and "simulation" not in offer.header,
        "the job has settings that may not travel",
    )
    return job, offer.array("attached", "|u1", -1).tobytes()
