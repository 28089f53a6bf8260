"""HDLD (Lv et al., 2023): hierarchical duality learning for dialogue."""
