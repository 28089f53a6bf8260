"""The judge that computes `coherence`: its training data, network, loss and saved files."""
