"""What the stages share: the graph vocabulary, evaluation, running programs, and torch's private API."""
