# A small model with mBART's architecture, trained from scratch.
name: tiny
