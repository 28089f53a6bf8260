"""The judge, a model that scores a reply's `coherence`: its training data, network, loss and saved files."""
