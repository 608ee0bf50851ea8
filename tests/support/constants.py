"""Other values for the library's constants, set in ways that fail when a constant has moved."""

import contextlib
import itertools
from unittest import mock

from resumable.engines import gradients


def set_constant(module, name, value):
    """For the rest of a rank's life. Tests in pytest's own process use monkeypatch.setattr."""
    mock.patch.object(module, name, value).start()


@contextlib.contextmanager
def several_buckets(size):
    """Spread the gradients of one training run over buckets of `size` bytes, and check that there were several."""
    contents = []
    initialise = gradients.Bucket.__init__

    def noting(bucket, *args, **kwargs):
        initialise(bucket, *args, **kwargs)
        contents.append(set(bucket.parameters))

    with mock.patch.object(gradients, "_BUCKET_BYTES", size), mock.patch.object(gradients.Bucket, "__init__", noting):
        yield
    assert any(one.isdisjoint(other) for one, other in itertools.combinations(contents, 2)), "there was only one bucket"
