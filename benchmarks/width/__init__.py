"""Every feature through the command, Python and the network, each beside a baseline.

`features` is the table, `inputs` makes the files, `verbs` says how to run and check a feature,
`baselines` does the same work with no privacy, `timing` runs one cell and `sweep` runs them all.
"""
