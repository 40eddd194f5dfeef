"""Plain Python control flow, traced into `cond` and `loop`."""
