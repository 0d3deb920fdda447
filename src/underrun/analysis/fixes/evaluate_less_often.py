"""Spend less of the job on evaluation."""

ADVICE = {"evaluation": "Evaluate less often."}
