# HDLD (Lv et al. 2023) on DailyDialog, with the paper's model size.
settings: {experiment: hdld_dailydialog, knn: none, metrics: bleurt}
seeds: [0, 1, 2]

# The paper searched these four learning rates by validation perplexity, and chose 8e-5 for HDLD.
# It also searched the batch sizes 64, 128, 256, 520, 720 and 1,000. Here every row has the one that it chose for HDLD.
search: {by: perplexity, seeds: [0]}
rows:
  Transformer: {model: transformer, stages: embeddings, search: &rates {optim.lr: [6e-5, 8e-5, 1e-4, 1.2e-4]}}
  HRED: {model: hred, search: *rates}
  NEXUS: {model: nexus, search: *rates}
  RegDG: {model: regdg, search: *rates}
  D2GPO: {model: d2gpo, search: *rates}
  ProphetChat: {model: prophetchat, search: *rates}
  AdaLabel: {model: adalabel, search: *rates}
  HDLD: {model: hdld, stages: embeddings, search: *rates}
  +Inter: {model: hdld_inter, stages: embeddings, search: *rates}
  +Intra: {model: hdld_intra, search: *rates}
  +Inter +Intra: {model: hdld_inter_intra, search: *rates}
  HDLD at 1:3: {model: hdld, model.length_ratio: 1:3, search: *rates}
  HDLD at 1:2: {model: hdld, model.length_ratio: 1:2, search: *rates}
  HDLD at 1:1: {model: hdld, model.length_ratio: 1:1, search: *rates}
  HDLD at 2:1: {model: hdld, model.length_ratio: 2:1, search: *rates}
  HDLD at 3:1: {model: hdld, model.length_ratio: 3:1, search: *rates}
baseline: Transformer
metrics: [bleu1, bleu2, bleu3, bleu4, dist1, dist2, bleurt]

# The paper makes these claims on all test examples. Each claim is also tested on the novel examples.
claims:
  - {better: HDLD, than: [Transformer, HRED, NEXUS, RegDG, D2GPO, ProphetChat, AdaLabel], in: [bleu2, dist2, bleurt], subset: [all, novel]}
  - {better: +Inter, than: Transformer, in: [bleu2, dist2], subset: [all, novel]}
  - {better: Transformer, than: +Intra, in: [bleu2, dist2], subset: [all, novel]}
  - {better: HDLD, than: [+Inter, +Intra, +Inter +Intra], in: bleu2, subset: [all, novel]}
  - {better: HDLD, than: [HDLD at 1:3, HDLD at 1:2, HDLD at 1:1, HDLD at 2:1, HDLD at 3:1], in: bleu2, subset: [all, novel]}
  # Each fixed length ratio still beats the three baselines that Figure 5 draws.
  - &ratio {better: HDLD at 1:3, than: [AdaLabel, RegDG, D2GPO], in: bleu2, subset: [all, novel]}
  - {<<: *ratio, better: HDLD at 1:2}
  - {<<: *ratio, better: HDLD at 1:1}
  - {<<: *ratio, better: HDLD at 2:1}
  - {<<: *ratio, better: HDLD at 3:1}

exhibits:
  Table 1: {kind: corpus, rows: Transformer}
  Table 2: {kind: table, rows: &systems [Transformer, HRED, NEXUS, RegDG, D2GPO, ProphetChat, AdaLabel, HDLD], subset: all}
  Table 3: {kind: table, rows: [Transformer, +Inter, +Intra, +Inter +Intra, HDLD], subset: all}
  Table 4: {kind: ratings, rows: *systems, criteria: hdld, samples: 500, raters: 5, subset: all}
  Table 5: {kind: replies, rows: *systems}
  Figure 4: {kind: embeddings, rows: [Transformer, +Inter, HDLD]}
  Figure 5:
    kind: curve
    rows: [HDLD at 1:3, HDLD at 1:2, HDLD at 1:1, HDLD at 2:1, HDLD at 3:1, HDLD]
    labels: [1:3, 1:2, 1:1, 2:1, 3:1, random]
    levels: [AdaLabel, RegDG, D2GPO]
    metrics: [bleu2, bleu4, dist1, dist2]
    subset: all
