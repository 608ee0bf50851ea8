"""How the nodes' launchers meet, and how they hear of each other during a start.

They meet through torch's rendezvous, which gives them a store for the start. Any call to that store can hang when the
network does, so all are made in threads, and the main thread stays free for signals.
"""

import contextlib
import dataclasses
import json
import os
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousHandler, RendezvousParameters, registry
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
from torch.distributed.elastic.rendezvous.utils import _parse_rendezvous_config

from resumable.tools.launcher.options import Options
from resumable.tools.launcher.restart_policy import NodeEnding

LOOPBACK = "127.0.0.1"
_BEAT_SECONDS = 0.1
# How long a node waits for the others to read the endings. The store may be in its process.
_LINGER_SECONDS = 5.0


class Patience(NamedTuple):
    """Times in seconds, from torch's settings in --rdzv-conf and with its defaults.

    Args:
        silence: A node that is silent for this long is lost.
        last_call: Enough nodes wait this long for more, before they start.
    """

    silence: float
    last_call: float


def parameters_of(options: Options) -> RendezvousParameters:
    """Return torch's form of the `options` that say how several nodes meet."""
    settings: dict[str, Any] = _parse_rendezvous_config(options.rdzv_conf)
    backend = options.rdzv_backend or "static"
    if backend == "static":
        # torch's static backend has no rounds, so a restart would read what the start before has left in the store.
        backend = "c10d"
        settings.setdefault("is_host", options.node_rank == 0)
        settings.setdefault("join_timeout", settings.get("timeout", 600))
        settings.setdefault("read_timeout", settings["join_timeout"])  # It also bounds the wait for node 0 to come up.
    endpoint = options.rdzv_endpoint or ""
    return RendezvousParameters(
        backend, endpoint, options.rdzv_id, options.min_nodes, options.max_nodes, options.local_addr, **settings
    )


def patience_of(options: Options) -> Patience:
    """Read the times that the `options` give for the rendezvous."""
    parameters = parameters_of(options)
    silence = int(parameters.get("keep_alive_interval", 5)) * int(parameters.get("keep_alive_max_attempt", 3))
    return Patience(silence, int(parameters.get("last_call_timeout", 30)))


def connect(options: Options) -> RendezvousHandler:
    """Return the handler through which this node meets the others that the `options` speak of. It may block."""
    if options.max_nodes == 1:
        return StaticTCPRendezvous(LOOPBACK, 0, rank=0, world_size=1, run_id=options.rdzv_id, timeout=60)
    # The ranks get a new store for each start. With torch's shared one, a node that joins would wait for ever.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    return registry.get_rendezvous_handler(parameters_of(options))


@contextlib.contextmanager
def waiting_at_most(store: dist.Store, seconds: float) -> Iterator[None]:
    """Within the block, make a wait for a key of the `store` raise `DistStoreError` after so many `seconds`."""
    usual = store.timeout  # type: ignore[attr-defined]
    store.set_timeout(timedelta(seconds=seconds))
    try:
        yield
    finally:
        store.set_timeout(usual)


def gather(store: dist.Store, topic: str, node: int, nodes: int, value: Any) -> list[Any]:
    """Give every node every node's value.

    Args:
        store: The start's.
        topic: A name that is used once in a start.
        node: This node's place.
        nodes: How many there are.
        value: This node's, which must fit JSON.
    """
    store.set(f"{topic}/{node}", json.dumps(value))
    return [json.loads(each) for each in store.multi_get([f"{topic}/{other}" for other in range(nodes)])]


class Peers:
    """Tells the other nodes how this one is doing during a start, and hears the same of them, in a thread.

    Args:
        store: The start's.
        handler: Knows whether a node is waiting to join.
        node: This node's place.
        nodes: How many there are.
        silence: The seconds after which a silent node is lost.

    Attributes:
        has_failure: Set it when a rank of this node has failed.
        has_rescue: Whether a rank of any node has saved the last finished step and ended. Set it for this node's.
        ending: Set it when all of them have ended.
        has_failure_elsewhere: Whether another node has had a failure.
        wants_new_group: Whether any node has seen one fall silent, or one wait to join.
        is_store_gone: Whether the store has broken off the connection.
        endings: Every node's, once all have ended or are lost. All nodes get the same.
    """

    def __init__(self, store: dist.Store, handler: RendezvousHandler, node: int, nodes: int, silence: float) -> None:
        self.has_failure = False
        self.has_rescue = False
        self.ending: NodeEnding | None = None
        self.has_failure_elsewhere = False
        self.wants_new_group = False
        self.is_store_gone = False
        self.endings: list[NodeEnding] | None = None
        self._store = store
        self._handler = handler
        self._keys = [f"state/{other}" for other in range(nodes)]
        self._own_key = self._keys[node]
        self._silence = silence
        self._last_answer = time.monotonic()
        self._last_heard: dict[str, tuple[bytes, float]] = {}  # By key, a node's state and when that was new.
        threading.Thread(target=self._talk, name="resumable-peers", daemon=True).start()

    @property
    def is_cut_off(self) -> bool:
        """Whether the store has not answered for so long that the others take this node for lost."""
        return time.monotonic() > self._last_answer + self._silence

    def _talk(self) -> None:
        try:
            for key in self._keys:  # So that reading never waits for a node that was lost before its first word.
                self._store.compare_set(key, "", "{}")
            while not self._store.check(["endings"]):
                self._beat()
                time.sleep(_BEAT_SECONDS)
            endings = [NodeEnding.from_json(each) for each in json.loads(self._store.get("endings"))]
        except Exception:  # Each backend has errors of its own.
            self.is_store_gone = True
            return
        self._linger(readers=sum(not ending.is_lost for ending in endings))
        self.endings = endings

    def _beat(self) -> None:
        own = {
            "beat": time.monotonic(),
            "has_failure": self.has_failure,
            "has_rescue": self.has_rescue,
            "wants_new_group": self.wants_new_group,
            "ending": self.ending and dataclasses.asdict(self.ending),
        }
        self._store.set(self._own_key, json.dumps(own))
        texts = self._store.multi_get(self._keys)
        self.wants_new_group |= self._handler.num_nodes_waiting() > 0
        now = time.monotonic()
        if self.is_cut_off:  # This process may have been suspended, which says nothing of the others.
            self._last_heard.clear()
        self._last_answer = now

        endings = []
        for key, text in zip(self._keys, texts, strict=True):
            if key not in self._last_heard or self._last_heard[key][0] != text:
                self._last_heard[key] = (text, now)
            state = json.loads(text)
            self.has_failure_elsewhere |= state.get("has_failure", False)
            self.has_rescue |= state.get("has_rescue", False)
            self.wants_new_group |= state.get("wants_new_group", False)
            if state.get("ending"):
                endings.append(state["ending"])
            elif now > self._last_heard[key][1] + self._silence:
                self.wants_new_group = True
                endings.append(dataclasses.asdict(NodeEnding(is_lost=True)))
        if len(endings) == len(self._keys):
            self._store.compare_set("endings", "", json.dumps(endings))  # The first node's view counts for all.

    def _linger(self, readers: int) -> None:
        deadline = time.monotonic() + _LINGER_SECONDS
        try:
            count = self._store.add("readers", 1)
            while count < readers and time.monotonic() < deadline:
                time.sleep(_BEAT_SECONDS / 5)
                count = self._store.add("readers", 0)
        except Exception:  # The store's node has seen all read, and has left.
            return
