questions:
  _target_: questions.Questions
