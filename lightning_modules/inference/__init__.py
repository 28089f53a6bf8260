"""Inference: generating, scoring and reranking a trained model's replies."""
