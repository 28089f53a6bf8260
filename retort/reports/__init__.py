"""What people read about finished runs: terminal tables, comparisons and HTML pages."""
