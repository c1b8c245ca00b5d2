"""Libraries that only some jobs need."""

from collections.abc import Iterator
from contextlib import contextmanager

from covey.core.errors import UserError

EXTRAS = {
    "energy": ("holidays",),
    "reinforce": ("gymnasium",),
    "tensorboard": ("tensorboardX",),
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
}


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around the imports of an extra's libraries."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (library := str(error.name).partition(".")[0]) not in EXTRAS[extra]:
            raise
        # Whoever installed a wheel has no folder, and the name "covey" may be another's on PyPI.
        raise UserError(
            f"This needs {library}. Run: pip install {' '.join(EXTRAS[extra])} "
            f'(or, in a clone of Covey: pip install ".[{extra}]")',
            public=f"it has not installed {library}",
        ) from None
