from lightning_modules.inference.reranker import Reranker


class Fresh(Reranker):
    """Prefers the reply with the most words that the context lacks."""

    def scores(self, context, candidates):
        said = set(" ".join(context).split())
        return [len(set(candidate.text.split()) - said) for candidate in candidates]
