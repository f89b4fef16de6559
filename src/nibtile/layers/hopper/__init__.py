"""For sm_90, on weights as `fp4.pack` lays them out there."""
