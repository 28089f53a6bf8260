"""This module goes once its callers have moved."""

from retort.config.overrides import option_type, parsed

__all__ = ["option_type", "parsed"]
