"""The user's programs: their forms, one training step of each, and running that on real tensors."""
