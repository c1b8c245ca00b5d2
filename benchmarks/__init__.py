"""Times Covey beside its peers, in turn and in one run. See docs/benchmarks.md."""
