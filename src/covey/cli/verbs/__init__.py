"""Each verb's options and help. A verb imports its work when it runs, so `--help` is quick."""
