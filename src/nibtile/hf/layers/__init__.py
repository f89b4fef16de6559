"""Running a loaded model's MLA and gated delta layers on nibtile's operators."""
