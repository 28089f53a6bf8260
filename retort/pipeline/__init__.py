"""The stages and systems of a run, and the runner that executes the stages."""
