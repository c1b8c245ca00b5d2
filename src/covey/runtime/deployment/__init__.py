"""A federation of real machines: who belongs, what each party keeps, and how a run is agreed."""
