"""Scripts to copy. They use only the public interface, and are not part of the wheel."""
