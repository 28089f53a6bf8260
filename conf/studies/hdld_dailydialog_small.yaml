# The HDLD paper's main claim, with models that are small enough for a CPU.
settings: {experiment: hdld_dailydialog_small, knn: none}
seeds: [0, 1, 2]
rows:
  Transformer: {model: transformer}
  AdaLabel: {model: adalabel}
  HDLD: {model: hdld}
baseline: Transformer
metrics: [bleu1, bleu2, bleu4, dist1, dist2, f1_word, perplexity]
claims:
  - {better: HDLD, than: [Transformer, AdaLabel], in: [bleu2, dist2], subset: [all, novel]}
  - {better: AdaLabel, than: Transformer, in: [bleu2, dist2], subset: [all, novel]}
