# Adds no systems to those that every run has.
