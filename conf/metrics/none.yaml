# Adds no metrics to those that every run gets.
