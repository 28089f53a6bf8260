# wandb sweep conf/wandb_sweep.yaml, then the `wandb agent` command that it prints.
project: retort
program: train.py
method: bayes
run_cap: 20
# A validation figure, so that no test score steers the search; novel, so that memorising does not win it.
metric:
  name: valid/novel_perplexity
  goal: minimize
parameters:
  optim.lr:
    distribution: log_uniform_values
    min: 3.0e-4
    max: 1.0e-2
  model.dropout:
    values: [0.0, 0.1, 0.3]
  optim.warmup_steps:
    values: [50, 200, 800]
# Settings that every run shares go here. Without a preset or a corpus, this sweeps the demo.
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - logger=wandb
  - knn=none
  - ${args_no_hyphens}
