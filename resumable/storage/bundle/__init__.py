"""Bundles, the stored form of a checkpoint: safetensors and JSON, checksummed, and committed at once by a manifest."""
