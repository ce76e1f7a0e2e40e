"""What is said beyond the proof: a counterexample, the line to edit, and the audit of rounding."""
