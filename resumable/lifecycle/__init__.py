"""Finding, comparing, restoring, saving and stopping a run. Nothing here knows of gradients."""
