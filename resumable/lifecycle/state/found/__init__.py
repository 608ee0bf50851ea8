"""The state that no state dict declares. `resumable.objects` finds it, and this package says where to look."""
