"""Score candidates from arrays of features. Nothing here knows about TVM or schedules."""
