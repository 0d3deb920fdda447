from underrun.analysis.rules.base import Rule

RULE = Rule(lambda _: "")
