# mBART's architecture, small, from scratch.
name: tiny
