# Which way of decoding holds up best when a fine-tuned distilgpt2 talks to itself? Small enough for a CPU.
# Train the judge first: retort judge data=dailydialog run_dir=judges/dailydialog
# All rows reuse the models of the study that this one extends, if its runs/ are in the --out folder.
extends: retrieval_dailydialog_small
settings:
  data.test_examples: 300  # no claim is about single replies, and MBR makes them slow
  conversations: self
  conversations.count: 100
  metrics: coherence  # also gives conversations their chat_quality
  metrics.coherence.judge: judges/dailydialog
rows:
  Greedy decoding: {}
  Sampling: {decode: sample}
  kNN: {knn: tuned}
  MBR reranking: {rerank: mbr}
baseline: Greedy decoding
metrics: [chat_quality, chat_repetition, chat_echo, chat_turns_to_loop, coherence, f1_gain]
claims:
  - {better: Sampling, than: Greedy decoding, in: [chat_repetition, chat_quality]}
  - {better: kNN, than: Greedy decoding, in: [chat_repetition, chat_quality]}
  - {better: MBR reranking, than: Greedy decoding, in: chat_repetition}
  - {better: MBR reranking, than: [Greedy decoding, Sampling], in: chat_quality}
