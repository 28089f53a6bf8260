"""The ways of replying that Retort brings. `retort/run/system.py` lists them."""
