"""The judge behind `coherence`: its training data, its network, its losses and its folder."""
