"""The choice of a split's encoding: for an encoder-decoder, or for one of the two kinds of causal model."""

from datamodules.examples import Examples
from datamodules.settings import DataSettings
from datamodules.tokens.encoding import EncodedSplit
from datamodules.tokens.separated_split import SeparatedSplit
from datamodules.tokens.template_split import TemplateSplit
from datamodules.tokens.tokenizer import DialogueTokenizer


def encode_split(examples: Examples, tokenizer: DialogueTokenizer, settings: DataSettings) -> EncodedSplit:
    """In the form that the tokenizer's model reads."""
    layout = tokenizer.layout
    kind = TemplateSplit if layout.chat_template else SeparatedSplit if layout.separators else EncodedSplit
    return kind(examples, tokenizer, settings)
