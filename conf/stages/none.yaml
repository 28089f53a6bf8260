# No metrics beyond those that every run gets.
