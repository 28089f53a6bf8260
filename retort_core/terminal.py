"""The one console for notices and progress bars, so that neither writes over the other."""

from rich.console import Console

notices = Console(stderr=True, markup=False, highlight=False, emoji=False)
