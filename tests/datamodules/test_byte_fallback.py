from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from datamodules.tokens.tokenizer import with_byte_fallback


def test_a_vocabulary_like_mt5s_spells_a_rare_character_in_bytes():
    pieces = ["<unk>", "▁", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    loaded = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, False))
    loaded.pre_tokenizer, loaded.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    mended = with_byte_fallback(loaded)
    assert mended.decode(mended.encode("a 𓅓 a").ids) == "a 𓅓 a" != loaded.decode(loaded.encode("a 𓅓 a").ids)
