"""The hopper tier: the chunked rule's two large kernels, in Gluon. They keep their scratch in an order of their own."""

from nibtile.gdn.tiers.hopper.ops import chunked_rule, rule_backward

__all__ = ["chunked_rule", "rule_backward"]
