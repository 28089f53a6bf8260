"""`python -m retort`, the form that `torchrun -m` takes."""

from retort.cli import main

main()
