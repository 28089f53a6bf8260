# Adds no callbacks to Retort's built-in ones.
