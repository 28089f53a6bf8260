# What retrieval adds to a fine-tuned distilgpt2, small enough for a CPU.
# For each seed, all rows share one trained model.
settings: {experiment: gpt_dailydialog_small, data.limit: 1500, data.test_examples: 1000, knn: none}
seeds: [0, 1, 2]
rows:
  No retrieval: {}
  The paper's kNN: {knn: paper, knn.index: auto}
  Default kNN: {knn: tuned}
  Similar exemplars: {exemplars: similar}
  Random exemplars: {exemplars: random}
baseline: No retrieval
metrics: [perplexity, bleu2, bleu4, dist2, f1_word]
claims:
  - {better: The paper's kNN, than: No retrieval, in: [bleu4, dist2], subset: [all, novel]}
  - {better: Default kNN, than: [No retrieval, The paper's kNN], in: perplexity, subset: novel}
  - {better: Similar exemplars, than: [No retrieval, Random exemplars], in: perplexity, subset: novel}
