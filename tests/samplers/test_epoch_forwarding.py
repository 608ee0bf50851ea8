import pytest
from torch.utils.data import ChainDataset, ConcatDataset, IterableDataset, StackDataset, Subset

import resumable as rs
from samplers import Mixture


class Listening(list):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch


WRAPPERS = {
    "Subset": lambda inner: Subset(inner, [0]),
    "ConcatDataset": lambda inner: ConcatDataset([[0], inner]),
    "StackDataset": lambda inner: StackDataset(inner, inner),
    "StackDataset by name": lambda inner: StackDataset(x=inner),
    "Mixture": lambda inner: Mixture([inner, [0]], [1, 1]),
}


@pytest.mark.parametrize("outer", WRAPPERS)
@pytest.mark.parametrize("middle", WRAPPERS)
def test_a_loader_reaches_inside_any_two_wrappers(outer, middle):
    inner = Listening([1, 2])
    rs.Loader(WRAPPERS[outer](WRAPPERS[middle](inner)), batch_size=1).tell_epoch(3)
    assert inner.epoch == 3


def test_a_loader_reaches_packed_documents_and_chained_streams():
    class Stream(IterableDataset):
        set_epoch = Listening.set_epoch
        __iter__ = list.__iter__

    documents, stream = Listening([[1, 2]]), Stream()
    rs.Loader(rs.pack(Subset(documents, [0]), 4), batch_size=1).tell_epoch(3)
    rs.Loader(ChainDataset([stream]), batch_size=1).tell_epoch(4)
    assert (documents.epoch, stream.epoch) == (3, 4)
