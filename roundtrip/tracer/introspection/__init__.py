"""Looking at the model's Python code and at torch's state, without changing either."""
