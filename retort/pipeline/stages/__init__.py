"""What a run does, one file for each stage. `plan.py` lists them."""
