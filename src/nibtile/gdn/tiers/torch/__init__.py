"""The torch tier, which computes in float32."""
