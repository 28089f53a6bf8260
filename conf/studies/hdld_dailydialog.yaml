# HDLD (Lv et al. 2023) on DailyDialog, with the paper's model size.
settings: {experiment: hdld_dailydialog, knn: none, metrics: bleurt}
seeds: [0, 1, 2]
rows:
  Transformer: {model: transformer, stages: embeddings}
  HRED: {model: hred}
  NEXUS: {model: nexus}
  RegDG: {model: regdg}
  D2GPO: {model: d2gpo}
  ProphetChat: {model: prophetchat}
  AdaLabel: {model: adalabel}
  HDLD: {model: hdld, stages: embeddings}
  +Inter: {model: hdld_inter, stages: embeddings}
  +Intra: {model: hdld_intra}
  +Inter +Intra: {model: hdld_inter_intra}
  HDLD at 1:3: {model: hdld, model.length_ratio: 1:3}
  HDLD at 1:2: {model: hdld, model.length_ratio: 1:2}
  HDLD at 1:1: {model: hdld, model.length_ratio: 1:1}
  HDLD at 2:1: {model: hdld, model.length_ratio: 2:1}
  HDLD at 3:1: {model: hdld, model.length_ratio: 3:1}
baseline: Transformer
metrics: [bleu1, bleu2, bleu3, bleu4, dist1, dist2, bleurt]

# The paper makes these claims on all test examples. Each claim is also tested on the novel examples.
claims:
  - {better: HDLD, than: [Transformer, HRED, NEXUS, RegDG, D2GPO, ProphetChat, AdaLabel], in: [bleu2, dist2], subset: [all, novel]}
  - {better: +Inter, than: Transformer, in: [bleu2, dist2], subset: [all, novel]}
  - {better: HDLD, than: [+Inter, +Intra, +Inter +Intra], in: bleu2, subset: [all, novel]}
  - {better: HDLD, than: [HDLD at 1:3, HDLD at 1:2, HDLD at 1:1, HDLD at 2:1, HDLD at 3:1], in: bleu2, subset: [all, novel]}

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
