"""Models of transformers and peft: what a run records of them, and the folders that those libraries read and write.

Both libraries are optional, and are imported on use.
"""
