"""The tiers."""
