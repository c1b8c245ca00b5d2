"""`python -m covey`, which is how `torchrun` starts it."""

from covey.cli import main

main()
