"""What to send to a model, and what to summarise: pure functions over values. No SQL."""

from chatledger.context.nesting import SubAgent, with_sub_agents
from chatledger.context.tokens import estimate_tokens
from chatledger.context.values import CompactionPlan, Context, Gap, Repair

__all__ = [
    "CompactionPlan",
    "Context",
    "Gap",
    "Repair",
    "SubAgent",
    "estimate_tokens",
    "with_sub_agents",
]
