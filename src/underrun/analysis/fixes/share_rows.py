"""Keep a dataset in memory that forked workers do not copy."""

ADVICE = {"memory_growth.workers": "Keep the rows in one array."}
