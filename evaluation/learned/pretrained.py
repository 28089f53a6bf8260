from evaluation.pretrained import load_pretrained  # noqa: F401
