"""The application: commands, the pipeline, the run folder and reports."""

__version__ = "0.5.0"
