"""Inputs that expose errors, for the audit and the tests."""
