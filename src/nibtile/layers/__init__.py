"""The kernels of a decode step: GEMVs, norms, rotary, ordinary attention, routing and sampling."""
