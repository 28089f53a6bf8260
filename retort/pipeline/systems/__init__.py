"""The built-in systems. `plan.py` chooses those of a run."""
