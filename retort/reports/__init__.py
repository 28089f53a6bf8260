"""Reports on finished runs: comparisons, terminal tables and HTML pages."""
