"""This module goes once its callers import retort.pipeline.devices."""

from retort.pipeline.devices import advising_on_memory, precision_for, require_working
from retort.pipeline.loaded_model import computing_in

__all__ = ["advising_on_memory", "computing_in", "precision_for", "require_working"]
