"""The hopper tier: the chunked rule's two large kernels, in Gluon. Their workspace has an order of its own."""

from nibtile.gdn.tiers.hopper.ops import chunked_rule, rule_backward

__all__ = ["chunked_rule", "rule_backward"]
