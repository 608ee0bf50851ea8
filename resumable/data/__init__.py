"""Batches by position: which samples make each step, and loading them."""
