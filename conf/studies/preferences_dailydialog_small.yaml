# Can training on MBR's choices give greedy decoding the gain of MBR? Small enough for a CPU.
# Train the judge first: retort judge data=dailydialog run_dir=judges/dailydialog
# The judge only scores the test replies. It takes no part in making pairs or in choosing a learning rate.
# Greedy and MBR reuse the models of the study that this one extends, if its runs/ are in the --out folder.
extends: retrieval_dailydialog_small
settings: {metrics: coherence, metrics.coherence.judge: judges/dailydialog, pairs.count: 1200}
seeds: [0, 1, 2]
search: {by: f1_gain, seeds: [0]}
rows:
  Greedy: {}
  MBR: {rerank: mbr}
  # Both rows below train for one epoch on the same pairs, with the same token budget per step and the same grid.
  Trained on winners: &on_pairs
    model_from: MBR
    pairs_from: MBR
    optim.warmup_steps: 10
    search: {optim.lr: [1e-5, 3e-5, 1e-4]}
  DPO: {<<: *on_pairs, model: dpo}
baseline: Greedy
metrics: [coherence, f1_gain, bleu2, dist2, perplexity]
claims:
  - {better: MBR, than: Greedy, in: [coherence, f1_gain]}
  - {better: Trained on winners, than: Greedy, in: [coherence, f1_gain]}
  - {better: DPO, than: [Greedy, Trained on winners], in: [coherence, f1_gain]}
