# XDailyDialog (Liu et al. 2023), with the paper's model sizes.
# The paper reports no search, so no row has one. The learning rate is its 3e-5 for mBART. It gives none for mT5, which has 2e-5.
seeds: [0, 1, 2]
rows:
  mBART:
    knn: none
    each: &mbart
      experiment: [mbart_de-de, mbart_en-en, mbart_it-it, mbart_zh-zh, mbart_en-de, mbart_de-en, mbart_zh-en, mbart_en-zh]
  mT5:
    each:
      experiment: [mt5_de-de, mt5_en-en, mt5_it-it, mt5_zh-zh, mt5_en-de, mt5_de-en, mt5_zh-en, mt5_en-zh]
  kNN-Chat: {each: *mbart}
  mBART multilingual: {experiment: mbart_multilingual, knn: none}
  mT5 multilingual: {experiment: mt5_multilingual}
  kNN-Chat multilingual: {experiment: mbart_multilingual}
baseline: mBART
metrics: [f1_char, bleu1, bleu2, bleu3, bleu4, dist1, dist2]

# The paper makes these claims on all test examples. Each claim is also tested on the novel examples.
claims:
  - {better: kNN-Chat, than: [mBART, mT5], in: bleu4, subset: [all, novel]}
  - {better: kNN-Chat, than: [mBART, mT5], in: dist2, subset: [all, novel]}
  - {better: kNN-Chat, than: kNN-Chat multilingual, in: bleu4, subset: [all, novel]}
  - {better: mBART, than: mBART multilingual, in: bleu4, subset: [all, novel]}
  - {better: mT5 multilingual, than: mT5, in: bleu4, subset: [all, novel]}
  - {better: kNN-Chat, task: en-de, than: kNN-Chat, than_task: de-de, in: bleu4, subset: [all, novel]}
  - {better: kNN-Chat, task: [de-en, zh-en], than: kNN-Chat, than_task: en-en, in: bleu4, subset: [all, novel]}
  - {better: kNN-Chat, task: en-zh, than: kNN-Chat, than_task: zh-zh, in: bleu4, subset: [all, novel]}

exhibits:
  Table 1: {kind: corpus, rows: mBART multilingual}
  Table 2: {kind: table, rows: &single [mBART, mT5, kNN-Chat], task: &monolingual [de-de, en-en, it-it, zh-zh], subset: all}
  Table 3: {kind: ratings, rows: *single, task: *monolingual, subset: all}
  Table 4: {kind: table, rows: &joint [mBART multilingual, mT5 multilingual, kNN-Chat multilingual], subset: all}
  Table 5: {kind: ratings, rows: *joint, subset: all}
  Table 6: {kind: table, rows: *single, task: &crosslingual [en-de, de-en, zh-en, en-zh], subset: all}
  Table 7: {kind: ratings, rows: *single, task: *crosslingual, subset: all}
