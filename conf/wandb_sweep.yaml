# Run `wandb sweep conf/wandb_sweep.yaml`, and then the `wandb agent` command that it prints.
project: retort
program: train.py
method: bayes
run_cap: 20
# The sweep optimises a validation score, so that test scores do not influence it.
# It uses the novel examples, so that memorising the training data is not rewarded.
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
# Add settings that all runs share to this command. Without a preset or a corpus, the sweep runs the demo.
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - logger=wandb
  - data.evaluate_on=valid
  - knn=none
  - ${args_no_hyphens}
