"""Assembles a job and runs it: the verbs that Python and the command line share."""

import signal

from covey.api.deploying import join, serve
from covey.api.predicting import align, predict
from covey.api.run import Run
from covey.api.simulating import check, simulate, tradeoff
from covey.api.tables import Checked

__all__ = ["Checked", "Run", "align", "check", "join", "predict", "serve", "simulate", "tradeoff"]

# Importing Polars makes a wait restart after Ctrl-C, so a party that is idle would never hear it.
if hasattr(signal, "siginterrupt"):
    signal.siginterrupt(signal.SIGINT, True)
