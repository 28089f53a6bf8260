"""ProphetChat (Liu et al., 2022), which simulates the dialogue's future before it replies.

This is Retort's interpretation of a short description. It was not checked against the authors' code.
"""
