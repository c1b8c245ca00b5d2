"""A linear model's loss and its derivatives, summed over one site's rows.

Coefficients are [outputs, inputs + 1], the intercept last. Two classes have one output. Float
labels mean half the squared error; integer labels, the log loss.
"""

import numpy as np

from covey.core.wire import Array, Arrays
from covey.data.schema import Schema
from covey.learn.metrics import log_probabilities

CHUNK = 1 << 17  # values of the matrix worked on at a time, to stay in cache


def shape(schema: Schema) -> tuple[int, int]:
    classes = len(schema.target.classes)
    return classes if classes > 2 else 1, len(schema.inputs) + 1


def derivatives(coefficients: Array, x: Array, y: Array, curvature: str | None) -> Arrays:
    """`curvature` adds the upper triangle of the "hessian", or of the inputs' "gram" matrix."""
    outputs, width = coefficients.shape
    size = {"hessian": outputs * width, "gram": width, None: 0}[curvature]
    loss, gradient, matrix = 0.0, np.zeros_like(coefficients), np.zeros((size, size))
    step = max(CHUNK // max(size, width), 1024)
    for start in range(0, len(x), step):
        rows, labels = x[start : start + step], y[start : start + step]
        logits = rows @ coefficients[:, :-1].T + coefficients[:, -1]
        if y.dtype.kind == "f":
            residuals, probabilities = logits - labels, None
            loss += np.square(residuals).sum() / 2
        else:
            log_p = log_probabilities(logits)
            loss -= log_p[np.arange(len(labels)), labels].sum()
            probabilities = np.exp(log_p)
            residuals = (probabilities - (labels[:, None] == np.arange(log_p.shape[1])))[
                :, -outputs:
            ]
        gradient[:, :-1] += residuals.T @ rows
        gradient[:, -1] += residuals.sum(0)
        if curvature:
            design = np.hstack([rows, np.ones((len(rows), 1))])
            if curvature == "gram" or probabilities is None:
                matrix += design.T @ design
            else:
                _add_hessian(matrix, design, probabilities)
    sums = {"loss": np.asarray(loss), "gradient": gradient}
    return sums | {"curvature": matrix[np.triu_indices(size)]} if curvature else sums


def _add_hessian(hessian: Array, design: Array, probabilities: Array) -> None:
    """Σ (diag(p) − ppᵀ) ⊗ xxᵀ over the rows."""
    if probabilities.shape[1] == 2:
        scaled = design * np.sqrt(probabilities[:, :1] * probabilities[:, 1:])
        hessian += scaled.T @ scaled
        return
    width = design.shape[1]
    weighted = probabilities[:, :, None] * design[:, None, :]  # [rows, classes, width]
    flat = weighted.reshape(len(design), -1)
    hessian -= flat.T @ flat
    for label, block in enumerate((flat.T @ design).reshape(-1, width, width)):
        place = slice(label * width, (label + 1) * width)
        hessian[place, place] += block
