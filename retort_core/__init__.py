"""Helpers for files, text, devices and errors, which every other package may import."""
