"""The rerankers that `rerank=` offers."""
