"""The one place that relies on the private names of torch's compiler. Its tests guard it."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch._dynamo
import torch.compiler.config
import xxhash
from torch._dynamo import convert_frame, guards
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables import builder
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils.weak import WeakIdKeyDictionary

from resumable.distributed.compiling.examples import Example, Input

_torchs_compile = convert_frame._compile
_compilers: list[Callable[["Frame"], Any]] = []  # One for each open run. The latest decides.
# In the name of an input: an object's address and the number of a compilation, which differ between processes.
_ADDRESS = re.compile(r"_\d{9,}(_c\d+)?")


class Call(NamedTuple):
    """What a function has read in one call.

    Args:
        kind: Equal for all calls that could share a graph.
        inputs: Dynamic where the script has asked for that.
    """

    kind: str
    inputs: Example


class Refusal(NamedTuple):
    """A graph whose guards do not take the present call.

    Args:
        takes: Given the variables of a call, whether they take that one.
    """

    takes: Callable[[dict[str, Any]], bool]


class _NotWanted(BaseException):
    """Ends a compilation before its kernels are made. torch would take an Exception for a fault of its own."""


@contextlib.contextmanager
def compiling_with(compiler: Callable[["Frame"], Any]) -> Iterator[None]:
    """Call `compiler` whenever torch.compile has no graph for a call. It returns what a `Frame` has compiled."""
    forget_graphs()  # What an earlier run has compiled would be missing in a process that skips that run.
    _compilers.append(compiler)
    convert_frame._compile = _compile
    try:
        yield
    finally:
        was_latest = _compilers[-1] == compiler
        _compilers.remove(compiler)
        if not _compilers:
            convert_frame._compile = _torchs_compile
        elif was_latest:
            forget_graphs()


def forget_graphs() -> None:
    """Empty torch's cache of graphs. The kernels stay on the disk."""
    torch._dynamo.reset_code_caches()


def _compile(*arguments: Any, **options: Any) -> Any:
    return _compilers[-1](Frame(arguments, options))


class Frame:
    """A call for which torch wants a graph.

    Args:
        arguments: Those of torch's own function that compiles it.
        options: That function's keyword arguments.

    Attributes:
        may_be_dynamic: False under `dynamic=False`, in an export, and inside another compilation.
    """

    def __init__(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._call = inspect.signature(_torchs_compile).bind(*arguments, **options)
        self._tensor_names = WeakIdKeyDictionary()
        self.may_be_dynamic = torch._dynamo.config.automatic_dynamic_shapes and not self._call.arguments["export"]

    def compile_as_written(self) -> Any:
        """Compile with no dynamic sizes but those that the script has asked for."""
        with torch._dynamo.config.patch(automatic_dynamic_shapes=False):
            return _torchs_compile(*self._call.args, **self._call.kwargs)

    def compile_static(self, is_wanted: Callable[[Call], bool]) -> tuple[Any, Call | None]:
        """Compile for the call's own sizes, unless `is_wanted` says no once the function has been traced.

        Returns:
            The graph and None, or None and the call.
        """

        def ask() -> None:
            if not is_wanted(trace.call()):
                raise _NotWanted

        trace = _Trace(self._call.arguments, self._tensor_names, {}, ask)
        try:
            with trace.installed():
                return self.compile_as_written(), None
        except _NotWanted:
            return None, trace.call()

    def compile_dynamic(
        self,
        example: Example,
        unfitting: Sequence[Example],
        refusals: Sequence[Refusal],
        is_in_use: Callable[[], bool],
    ) -> Any:
        """Compile as if the call had the sizes of an example.

        Args:
            example: It must fit the call.
            unfitting: Earlier examples. The graph takes no call that fits one.
            refusals: Earlier graphs. It takes no call that one of them takes.
            is_in_use: Once it says no, the graph takes no call at all.

        Returns:
            The graph, a Refusal, or None if torch would not compile the same code with dynamic sizes.
        """
        own_guards: list[Any] = []

        def add_guard(guard_builder: Any, guard: Any) -> None:
            own_guards.append(guard_builder.guard_manager)
            conditions = ["___is_in_use()", *(trace.differs_from(other) for other in unfitting)]
            conditions += [f"not ___refusals[{number}].takes(L)" for number in range(len(refusals))]
            names = {**guards._get_closure_vars(), "___is_in_use": is_in_use, "___refusals": tuple(refusals)}
            reason = ["the run's history gives this call another graph"]  # Only one, as torch would evaluate several.
            guard_builder.add_python_lambda_leaf_guard_to_root(conditions, reason, names, is_epilogue=True)

        def finish() -> None:
            if not trace.inputs.keys() >= example.keys():  # It has ended sooner than the static trace.
                raise _NotWanted
            trace.output.guards.add(GlobalStateSource().make_guard(add_guard))

        trace = _Trace(self._call.arguments, self._tensor_names, example, finish)
        # The keys of Inductor's cache on the disk leave out the sizes that a dynamic kernel was tuned to.
        tuned_to = _hash([(name, each.numbers, each.offset) for name, each in sorted(example.items())])
        compiler_config: Any = torch.compiler.config
        try:
            with trace.installed(), compiler_config.patch(cache_key_tag=compiler_config.cache_key_tag + tuned_to):
                result = self.compile_as_written()
        except _NotWanted:
            return None
        except AssertionError:  # torch asserts that new guards take the call.
            if own_guards and not own_guards[-1].check(self._call.arguments["locals"]):
                return Refusal(own_guards[-1].check)
            raise
        return result if result.guarded_code else None


class _Trace:
    """Notes the inputs that torch meets while it traces a function, and gives them an example's numbers.

    Args:
        frame: The arguments of torch's compile function, by name.
        tensor_names: The name of each tensor among the inputs, as far as this call's traces have met them.
        example: The inputs that it does not name keep their own numbers, which are all fixed.
        on_traced: Is called once all inputs are known, and before any kernel is made.
    """

    def __init__(
        self, frame: dict[str, Any], tensor_names: Any, example: Example, on_traced: Callable[[], None]
    ) -> None:
        self._code = frame["code"]
        self._module = frame["globals"].get("__name__")
        self._has_gradients = torch.is_grad_enabled()
        self._tensor_names = tensor_names
        self._example = example
        self._on_traced = on_traced
        self._begin(None)

    def _begin(self, output: Any) -> None:
        self.output = output
        self.inputs: dict[str, Input] = {}
        self._names: dict[str, str] = {}  # By the expression that reads the input.
        self._traits: dict[str, object] = {}  # By name, what all calls of a kind have in common.
        self._stand_ins: dict[str, Input] = {}  # By expression, the numbers that a tensor is traced with.
        self._is_traced = False
        self._is_in_tensor = False

    def call(self) -> Call:
        """What has been read."""
        traits = _hash([self._has_gradients, sorted(self._traits.items())])
        return Call(f"{self._module}.{self._code.co_qualname} {traits}", self.inputs)

    def differs_from(self, other: Example) -> str:
        """Return an expression that says whether a call which fits the example does not fit an `other`, earlier one."""
        differences = []
        for expression, name in self._names.items():
            if name in other:
                for place, number in other[name].fixed().items():
                    if place in self._example[name].dynamic:
                        differences.append(f"{_number_at(expression, other[name], place)} != {number}")
        return f"({' or '.join(differences)})"

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Put our steps into torch's. It compiles under a lock, so no other thread meets them."""
        with (
            _wrapped(builder, "_automatic_dynamic", self._choose_dynamic_sizes),
            _wrapped(ShapeEnv, "_create_symbolic_sizes_strides_storage_offset", self._make_sizes),
            _wrapped(builder.VariableBuilder, "wrap_symint", self._make_integer),
            _wrapped(OutputGraph, "call_user_compiler", self._make_kernels),
            _wrapped(OutputGraph, "compile_subgraph", self._end_graph),
        ):
            yield

    def _is_ours(self, output: Any) -> bool:
        if output.root_tx.f_code is not self._code:
            return False
        if output is not self.output:  # torch traces anew after it has found where a graph must break.
            self._begin(output)
        return True

    def _name(self, source: Any) -> str:
        if source.name not in self._names:
            name = _ADDRESS.sub("", source.name)
            while name in self._traits:
                name += "'"
            self._names[source.name] = name
        return self._names[source.name]

    def _choose_dynamic_sizes(
        self, original: Any, tensor: Any, tx: Any, source: Any, is_static: bool, *rest: Any, **options: Any
    ) -> Any:
        if self._is_in_tensor or not self._is_ours(tx.output):
            return original(tensor, tx, source, is_static, *rest, **options)
        self._is_in_tensor = True  # torch calls it again for a view's base, and for the parts of a subclass.
        try:
            context = original(tensor, tx, source, is_static, *rest, **options)
        finally:
            self._is_in_tensor = False
        if not _has_plain_sizes(tensor) or DimDynamic.UNBACKED in context.dynamic_sizes:
            return context
        if source.name.endswith("._base"):  # No input, as a graph does not check whether it is given a view.
            self._follow_example(tensor, source.name, context)
            return context
        name = self._name(source)
        if is_static:  # Such as a parameter.
            self._traits[name] = (tensor.dtype, tuple(tensor.shape))
            return context
        asked = _asked_dimensions(context)
        # A graph is never dynamic over the sizes 0 and 1.
        self._traits[name] = (tensor.dtype, [min(size, 2) for size in tensor.shape], sorted(asked))
        self.inputs[name] = Input((*tensor.shape, *tensor.stride()), tensor.storage_offset()).with_dynamic(asked)
        self._tensor_names[tensor] = name
        self._follow_example(tensor, source.name, context)
        if context.view_base_context:
            self._follow_example(tensor._base, f"{source.name}._base", context.view_base_context)
        return context

    def _follow_example(self, tensor: torch.Tensor, expression: str, context: Any) -> None:
        """A view's base keeps its own sizes, which no kernel sees, unless it is an input too."""
        example = self._example.get(self._tensor_names.get(tensor))
        _make_dynamic(context, example.dynamic if example else frozenset())
        if example:
            self._stand_ins[expression] = example

    def _make_sizes(
        self,
        original: Any,
        shapes: Any,
        sizes: Any,
        strides: Any,
        offset: Any,
        marks: Any,
        source: Any,
        **options: Any,
    ) -> Any:
        is_ours = self.output is not None and shapes is self.output.shape_env
        if is_ours and (example := self._stand_ins.get(source.name)):
            strides = example.numbers[len(sizes) :]
            sizes = example.numbers[: len(sizes)]
            offset = example.offset
        return original(shapes, sizes, strides, offset, marks, source, **options)

    def _make_integer(self, original: Any, variables: Any, value: int, *rest: Any, **options: Any) -> Any:
        if rest or options or not self._is_ours(variables.tx.output):  # With those, the script has said what it wants.
            return original(variables, value, *rest, **options)
        name = self._name(variables.source)
        asked = set() if torch._dynamo.config.assume_static_by_default else {0}
        self._traits[name] = sorted(asked)
        self.inputs[name] = Input((value,)).with_dynamic(asked)
        example = self._example.get(name, Input((value,)))
        with torch._dynamo.config.patch(assume_static_by_default=not example.dynamic):
            return original(variables, example.numbers[0])

    def _make_kernels(self, original: Any, output: Any, *rest: Any, **options: Any) -> Any:
        self._note_end(output)
        return original(output, *rest, **options)

    def _end_graph(self, original: Any, output: Any, *rest: Any, **options: Any) -> Any:
        result = original(output, *rest, **options)
        self._note_end(output)  # A graph with no operations needs no kernels.
        return result

    def _note_end(self, output: Any) -> None:
        if self._is_ours(output) and not self._is_traced:
            self._is_traced = True
            self._on_traced()


def _has_plain_sizes(tensor: Any) -> bool:
    if tensor.is_nested or tensor.layout != torch.strided or is_traceable_wrapper_subclass(tensor):
        return False
    return all(type(size) is int for size in tensor.shape)


def _asked_dimensions(context: Any) -> set[int]:
    """Those of `dynamic=True` and `mark_dynamic`. Not those that an earlier graph has marked on its result."""
    choices = enumerate(zip(context.dynamic_sizes, context.constraint_sizes, strict=True))
    return {place for place, (choice, constraint) in choices if choice is DimDynamic.DUCK or constraint}


def _make_dynamic(context: Any, places: frozenset[int]) -> None:
    """Make torch's `context` for a tensor dynamic at these `places` of its sizes and strides, and only there."""
    dimensions = len(context.dynamic_sizes)
    has_dynamic_size = any(place < dimensions for place in places)
    for dimension in range(dimensions):
        if dimension not in places:
            context.dynamic_sizes[dimension] = DimDynamic.STATIC
            context.constraint_sizes[dimension] = None
        elif context.dynamic_sizes[dimension] is DimDynamic.STATIC:
            context.dynamic_sizes[dimension] = DimDynamic.DYNAMIC
        if dimensions + dimension in places and not has_dynamic_size:
            context.dynamic_strides[dimension] = DimDynamic.DYNAMIC


def _number_at(expression: str, example: Input, place: int) -> str:
    dimensions = len(example.numbers) // 2
    if not dimensions:
        return expression
    return f"{expression}.size({place})" if place < dimensions else f"{expression}.stride({place - dimensions})"


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())


@contextlib.contextmanager
def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Let `wrapper` stand in for a function of `owner`. Its first argument is that function."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))
    try:
        yield
    finally:
        setattr(owner, name, original)
