"""Studies: rows, seeds and claims to jobs, and the jobs' scores to one report."""
