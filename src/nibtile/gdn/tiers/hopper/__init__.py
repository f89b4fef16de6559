"""The hopper tier: the chunked rule's two large kernels, in Gluon. Their workspace has an order of its own."""
