# HDLD (Lv et al. 2023) on OpenSubtitles, with the paper's model size.
# Figure 5 is omitted, because the dialogues are too short for it.
extends: hdld_dailydialog
settings: {experiment: hdld_opensubtitles}

# Every row searches the paper's four learning rates, as on DailyDialog.
rows:
  Transformer: {model: transformer, search: &rates {optim.lr: [6e-5, 8e-5, 1e-4, 1.2e-4]}}
  HRED: {model: hred, search: *rates}
  NEXUS: {model: nexus, search: *rates}
  RegDG: {model: regdg, search: *rates}
  D2GPO: {model: d2gpo, search: *rates}
  ProphetChat: {model: prophetchat, search: *rates}
  AdaLabel: {model: adalabel, search: *rates}
  HDLD: {model: hdld, search: *rates}
  +Inter: {model: hdld_inter, search: *rates}
  +Intra: {model: hdld_intra, search: *rates}
  +Inter +Intra: {model: hdld_inter_intra, search: *rates}

claims:
  - {better: HDLD, than: [Transformer, HRED, NEXUS, RegDG, D2GPO, ProphetChat, AdaLabel], in: [bleu2, dist2, bleurt], subset: [all, novel]}
  - {better: +Inter, than: Transformer, in: [bleu2, dist2], subset: [all, novel]}
  - {better: Transformer, than: +Intra, in: [bleu2, dist2], subset: [all, novel]}

exhibits:
  Table 1: {kind: corpus, rows: Transformer}
  Table 2: {kind: table, rows: &systems [Transformer, HRED, NEXUS, RegDG, D2GPO, ProphetChat, AdaLabel, HDLD], subset: all}
  Table 3: {kind: table, rows: [Transformer, +Inter, +Intra, +Inter +Intra, HDLD], subset: all}
  Table 4: {kind: ratings, rows: *systems, criteria: hdld, samples: 500, raters: 5, subset: all}
