"""Which engine `Run(engine=...)` gets."""

import resumable as rs
from resumable import engines
from resumable.distributed.process_group import World
from resumable.engines.ddp import DDPEngine


class Derived(rs.DDP):
    pass


class DerivedEngine(DDPEngine):
    pass


def engine_class(choice):
    world = World("cpu")
    return type(engines.make_engine(choice, world, engines.Precision("fp32", rs.LossScale(), world.device)))


def test_a_subclass_of_options_gets_its_own_engine_once_it_has_one(monkeypatch):
    assert engine_class(Derived()) is DDPEngine
    monkeypatch.setitem(engines._ENGINES, "derived", (Derived, __name__, "DerivedEngine"))
    assert engine_class(Derived()) is engine_class("derived") is DerivedEngine
    assert engine_class(rs.DDP()) is DDPEngine
