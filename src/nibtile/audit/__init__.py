"""Private: `nibtile check` and `nibtile audit`, which hold the operators to their definitions and their promises."""
