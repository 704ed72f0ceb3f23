"""Which sequences share a packed row."""

from paceline.seqpack.planning.plans import Plan, attention_cost, plan

__all__ = ["Plan", "attention_cost", "plan"]
