"""Moved to `datamodules.audit.copies`."""

from datamodules.audit.copies import NearCopies

__all__ = ["NearCopies"]
