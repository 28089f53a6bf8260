from datamodules.dialogue import Corpus, Dialogue


def read(request):
    splits = {}
    for split in ("train", "valid", "test"):
        lines = (request.root / f"{split}.txt").read_text("utf-8").splitlines()
        splits[split] = [Dialogue({"en": tuple(line.split("|"))}) for line in lines]
    return Corpus(splits)
