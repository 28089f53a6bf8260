from evaluation.ratings.sheets import usual_capitals  # noqa: F401
