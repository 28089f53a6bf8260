"""Studies: running a job for each row and seed, and testing the claims in one report."""
