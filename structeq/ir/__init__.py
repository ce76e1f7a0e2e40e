"""What the stages hand to each other: the raw graph and its evaluator, findings and assumptions."""
