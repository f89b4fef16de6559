"""The torch tier. It works on a few MiB of rows at a time, so no dense copy of a weight ever exists."""
