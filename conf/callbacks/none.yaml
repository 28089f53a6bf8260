# No callbacks beyond Retort's own.
