# HDLD (Lv et al. 2023) on OpenSubtitles, with the paper's model size.
# Figure 5 is omitted, because the dialogues are too short for it.
extends: hdld_dailydialog
settings: {experiment: hdld_opensubtitles}
rows:
  Transformer: {model: transformer}
  HRED: {model: hred}
  NEXUS: {model: nexus}
  RegDG: {model: regdg}
  D2GPO: {model: d2gpo}
  ProphetChat: {model: prophetchat}
  AdaLabel: {model: adalabel}
  HDLD: {model: hdld}
  +Inter: {model: hdld_inter}
  +Intra: {model: hdld_intra}
  +Inter +Intra: {model: hdld_inter_intra}

claims:
  - {better: HDLD, than: [Transformer, HRED, NEXUS, RegDG, D2GPO, ProphetChat, AdaLabel], in: [bleu2, dist2], subset: [all, novel]}
  - {better: +Inter, than: Transformer, in: [bleu2, dist2], subset: [all, novel]}

exhibits:
  Table 1: {kind: corpus, rows: Transformer}
  Table 2: {kind: table, rows: &systems [Transformer, HRED, NEXUS, RegDG, D2GPO, ProphetChat, AdaLabel, HDLD], subset: all}
  Table 3: {kind: table, rows: [Transformer, +Inter, +Intra, +Inter +Intra, HDLD], subset: all}
  Table 4: {kind: ratings, rows: *systems, criteria: hdld, samples: 500, raters: 5, subset: all}
