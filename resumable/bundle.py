"""`rs.bundle`: store any nested state as safetensors and JSON, checksummed and without pickle."""

from resumable.storage.bundle.standalone import digest, load, save

__all__ = ["digest", "load", "save"]
