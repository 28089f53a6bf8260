from lightning_modules.phases import Phase
from lightning_modules.seq2seq import Seq2Seq


class Staged(Seq2Seq):
    def configure_phases(self):
        return [Phase("decoder", [self.backbone.model.get_decoder()], max_steps=3), Phase("all", [self])]
