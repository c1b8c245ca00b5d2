"""Where tasks run: the node host, the simulator and the run folder."""
