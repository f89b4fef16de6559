"""Choosing FP4 weights by what their layers get as inputs. docs/design/calibration.md has the method."""
