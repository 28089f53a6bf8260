# The HDLD paper's main claim, with models that are small enough for a CPU. We estimate four hours on two cores.
# First train the judge: retort judge data=dailydialog --language-model none run_dir=judges/dailydialog_fast
settings:
  experiment: hdld_dailydialog_small
  knn: none
  optim: muon   # the paper uses Adam, which leaves these models undertrained in so few steps
  optim.warmup_steps: 120
  trainer.max_steps: 800
  trainer.val_check_interval: 400
  trainer.val_replies: 0
  metrics: coherence
  metrics.coherence.judge: judges/dailydialog_fast
seeds: [3, 4, 5, 6, 7]
search: {by: perplexity, seeds: [3]}
rows:
  Transformer: {model: transformer, search: &rates {optim.lr: [5e-3, 1e-2, 2e-2]}}
  AdaLabel: {model: adalabel, search: *rates}
  HDLD: {model: hdld, search: *rates}
baseline: Transformer
metrics: [f1_gain, coherence, bleu2, bleu4, dist2, perplexity]
claims:
  - {better: HDLD, than: [Transformer, AdaLabel], in: [f1_gain, coherence, bleu2, dist2], subset: novel}
