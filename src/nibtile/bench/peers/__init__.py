"""How to call other libraries. Each is imported only by a call of it."""
