"""Device code that the triton and hopper tiers share, with its launches."""
