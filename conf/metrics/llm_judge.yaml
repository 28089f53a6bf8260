llm_judge:
  _target_: evaluation.learned.llm_judge.LlmJudge
  url: null
  model: null
  criterion: appropriateness
  context_turns: 20
  max_tokens: 8
  concurrency: 8
  timeout: 60
  retries: 5
  extra_body: {}
