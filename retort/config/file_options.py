"""This module goes once its callers have moved."""

from retort.config.overrides import file_options, without_file_options

__all__ = ["file_options", "without_file_options"]
