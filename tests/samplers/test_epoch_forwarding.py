from torch.utils.data import ConcatDataset, Subset

import resumable as rs
from samplers import Mixture


class Listening(list):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch


def test_a_loader_reaches_inside_wrappers():
    inner = Listening([1, 2])
    rs.Loader(ConcatDataset([[0], Subset(inner, [0])]), batch_size=1).tell_epoch(3)
    assert inner.epoch == 3


def test_a_mixture_tells_only_its_own_members():
    member = Listening([1])
    wrapped = Listening([2])
    Mixture([member, Subset(wrapped, [0])], [1, 1]).set_epoch(3)
    assert (member.epoch, wrapped.epoch) == (3, None)
