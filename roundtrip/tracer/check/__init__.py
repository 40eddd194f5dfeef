"""Running the user's model for real, to confirm that what was traced does the same."""

from roundtrip.tracer.check.check import CheckFailed, check, fails_in_training, runs_on
from roundtrip.tracer.check.eval_weights import settle_weights

__all__ = ["CheckFailed", "check", "fails_in_training", "runs_on", "settle_weights"]
