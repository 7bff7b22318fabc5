"""The self-check: what this machine has, and whether every usable router and executor computes the right sums."""
