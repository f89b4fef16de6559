"""How to call other libraries. Each function imports its peer, does its set-up, and returns the call to time."""
