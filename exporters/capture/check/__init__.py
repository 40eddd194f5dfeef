"""Running the user's model for real, to confirm that what was traced does the same."""

from roundtrip.exporters.capture.check.checking import CheckFailed, check, runs_on
from roundtrip.exporters.capture.check.settling import settle_weights

__all__ = ["CheckFailed", "check", "runs_on", "settle_weights"]
