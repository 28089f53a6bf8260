# Adds no stages to those that every run has.
