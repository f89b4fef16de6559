"""The hopper tier: the chunked rule's two large kernels, in Gluon. They read and write what the Triton ones do."""

from nibtile.gdn.hopper.dispatch import chunked_rule

__all__ = ["chunked_rule"]
