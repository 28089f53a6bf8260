"""ProphetChat (Liu et al., 2022), which imagines what will follow its reply. It is our reading."""
