"""The built-in stages of a run. `plan.py` lists them in order."""
