"""The rule's backward."""
