# The XDailyDialog paper's claims, with models that are trained from scratch and small enough for a CPU.
seeds: [0, 1, 2]
rows:
  Model: {knn: none, each: &single {experiment: [tiny_monolingual, tiny_crosslingual]}}
  kNN-Chat: {knn: paper, knn.index: auto, each: *single}
  Model multilingual: {experiment: tiny_multilingual, knn: none}
  kNN-Chat multilingual: {experiment: tiny_multilingual, knn: paper, knn.index: auto}
baseline: Model
metrics: [f1_char, bleu1, bleu2, bleu4, dist1, dist2]
claims:
  - {better: kNN-Chat, than: Model, in: [bleu4, dist2], subset: [all, novel]}
  - {better: kNN-Chat, than: kNN-Chat multilingual, in: bleu4, subset: [all, novel]}
  - {better: kNN-Chat, task: zh-en, than: kNN-Chat, than_task: en-en, in: bleu4, subset: [all, novel]}
