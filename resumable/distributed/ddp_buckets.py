"""Making a script's own `DistributedDataParallel` add gradients in the same order in every step.

DDP puts all gradients in one bucket for a process's first backward pass, and then arranges them anew. A gradient's
place in its bucket decides in which order the ranks' terms are added. So the first step after a resume would round
otherwise than the same step of an unbroken run.
"""

from typing import Any

from torch.nn.parallel import DistributedDataParallel


def settle_buckets(wrapper: DistributedDataParallel) -> None:
    """Give a `wrapper` its final buckets now. Every rank calls it."""
    ddp: Any = wrapper
    never_rearranges = ddp.find_unused_parameters and not ddp.static_graph
    if ddp.process_group.size() < 3 or never_rearranges or ddp._has_rebuilt_buckets:  # Two terms have only one sum.
        return
    # The last layers' gradients are ready first, and can travel while the others are computed.
    parameters, is_sparse = ddp._build_params_for_reducer()
    parameters = parameters[::-1]
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp.reducer._remove_autograd_hooks()
    ddp._ddp_init_helper(parameters, is_sparse[::-1], names, ddp.static_graph)
    if ddp.static_graph:
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()

    hooks = ddp._comm_hooks
    ddp._comm_hooks = []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)

    ddp.reducer._push_all_rebuilt_params()
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
