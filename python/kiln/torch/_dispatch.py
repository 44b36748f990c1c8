"""Runs any descriptor: directly when eager, and as a custom op when PyTorch is tracing."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._C import _is_tracing
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import kiln
from kiln import _native
from kiln._runtime import descriptor_text
from kiln.torch import _inductor

# Without the table, a run would take the default stream for the current one.
if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"PyTorch {torch.__version__} lacks DLPack's C exchange table; upgrade it")

_DTYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "fp8_e4m3",
    torch.float8_e5m2: "fp8_e5m2",
}

# Never emptied, since a CUDA graph may hold an operation's kernels.
_ops: dict[tuple[str, int], kiln.Op] = {}


def describe(op: str, **fields: Any) -> str:
    """A descriptor as JSON text, cheaply enough to call before each run.

    A value may be a `torch.dtype`. A field that is None takes its default.
    """
    if torch.compiler.is_compiling():
        return _describe_constant(op, **{name: _static(value) for name, value in fields.items()})
    # A projection's "inputs" is a count.
    if isinstance(fields.get("inputs"), Mapping):
        fields["inputs"] = tuple(fields["inputs"].items())
    return _describe_cached(op, **fields)


def _static(value: Any) -> Any:
    """Has the compiler specialise on a number that it holds as a symbol."""
    is_number = isinstance(value, (int, float, torch.SymInt, torch.SymFloat))
    return guard_scalar(value) if is_number else value


def _describe(op: str, **fields: Any) -> str:
    descriptor: dict[str, Any] = {"op": op}
    for name, value in fields.items():
        if isinstance(value, torch.dtype):
            if value not in _DTYPE_NAMES:
                raise kiln.UnsupportedError(
                    f"{name} is {value}, for which Kiln has no kernel; "
                    "convert to torch.bfloat16 or torch.float16"
                )
            descriptor[name] = _DTYPE_NAMES[value]
        elif value is not None:
            descriptor[name] = (
                dict(value) if name == "inputs" and not isinstance(value, int) else value
            )
    return json.dumps(descriptor)


_describe_cached = functools.lru_cache(maxsize=None, typed=True)(_describe)
_describe_constant = torch.compiler.assume_constant_result(_describe)


def prepare(descriptor: kiln.Descriptor, device: int | torch.device) -> kiln.Op:
    """The operation that `run` uses, created now if need be."""
    if isinstance(device, torch.device):
        device = _native.device_of(torch.empty(0, device=device), "device")
    key = (descriptor_text(descriptor), device)
    # Of two threads that both create it, the first one's stands.
    return _ops.get(key) or _ops.setdefault(key, kiln.Op(*key))


def run(descriptor: kiln.Descriptor, /, **arguments: Any) -> None:
    """As `kiln.Op.run`, but with no `stream` or `workspace`. Text from `describe` is quickest."""
    if not isinstance(descriptor, str):
        descriptor = describe(**descriptor)
    if _is_traced():
        _call_custom_op(descriptor, **arguments)
    else:
        first = _first_argument(descriptor)
        _op_for(descriptor, arguments.get(first), first).run(**arguments)


def derived_runner(
    spell: Callable[..., str], tensors: tuple[Any, ...], fields: dict[str, Any], name: str
) -> Callable[..., None]:
    """What runs `spell(*tensors, **fields)`, which must not depend on any first extent.

    Reading dtypes and shapes in Python takes as long as a launch, so each case is spelled once.
    """
    if _is_traced():
        return functools.partial(_call_custom_op, spell(*tensors, **fields))
    known, signature = _derived_ops(spell, **fields), _native.signature(tensors)
    if signature not in known:
        known[signature] = _op_for(spell(*tensors, **fields), tensors[0], name)
    return known[signature].run


@functools.lru_cache(maxsize=None, typed=True)
def _derived_ops(spell: Callable[..., str], /, **fields: Any) -> dict[bytes, kiln.Op]:
    """Those that `spell` has asked for with these fields, by the tensors' signature."""
    return {}


def _is_traced() -> bool:
    if is_dynamo_compiling() or is_in_torch_dispatch_mode():
        return True
    if _is_tracing():
        # Its graph would lack the kernel, and return memory that nothing wrote.
        raise kiln.UnsupportedError("torch.jit.trace cannot record Kiln; use torch.compile")
    return False


def _call_custom_op(descriptor: str, /, **arguments: Any) -> None:
    family, input_names = _outline_constant(descriptor)
    given = {}
    for name, value in arguments.items():
        if value is None:
            continue
        if name == "inputs":
            given[name] = [_tensor(each) for each in _in_declared_order(value, input_names)]
        else:
            given[name] = _tensor(value) if name.endswith("_scale") else value
    with torch.no_grad():
        getattr(torch.ops.kiln, family).default(descriptor, **given)


def _tensor(value: torch.Tensor | float) -> Any:
    """A number as `kiln.Op.run` reads it."""
    if isinstance(value, torch.Tensor):
        return value
    dtype = torch.float32 if isinstance(value, (float, torch.SymFloat)) else torch.int32
    return torch.tensor(value, dtype=dtype, device="cpu")


def _op_for(descriptor: str, first: object, name: str) -> kiln.Op:
    device = _native.device_of(first, name)
    return _ops.get((descriptor, device)) or prepare(descriptor, device)


def _outline(descriptor: str) -> tuple[str, tuple[str, ...]]:
    """The family, and the names of the declared inputs."""
    try:
        fields = json.loads(descriptor)
        family = "delta_rule" if fields["op"] == "kda" else fields["op"]
        declares = "inputs" in _native.FIELDS[family]
        return family, tuple(fields.get("inputs", ())) if declares else ()
    except (ValueError, KeyError, TypeError):
        kiln.check_supported(descriptor, "sm_90a")  # says what is wrong with it
        raise


_outline_cached = functools.cache(_outline)
_outline_constant = torch.compiler.assume_constant_result(_outline)


@functools.cache
def _first_argument(descriptor: str) -> str:
    return next(iter(_native.FIELDS[_outline(descriptor)[0]]))


def _in_declared_order(
    inputs: Mapping[str, torch.Tensor], names: tuple[str, ...]
) -> list[torch.Tensor]:
    if sorted(inputs) != sorted(names):
        raise kiln.InvalidArgumentError(
            f"inputs has {sorted(inputs)}; pass those that the descriptor declares, {sorted(names)}"
        )
    return [inputs[name] for name in names]


def _schema(family: str) -> str:
    spellings = {
        "read": "Tensor? {0}=None",
        "written": "Tensor({0}!)? {0}=None",
        "float": "float {0}=0",
        "int": "SymInt {0}=0",
        "parts": "Tensor[]? {0}=None",
        "inputs": "Tensor[]? {0}=None",
    }
    fields = [spellings[kind].format(name) for name, kind in _native.FIELDS[family].items()]
    return f"{family}(str descriptor, {', '.join(fields)}) -> ()"


def _kernel(family: str) -> Callable[..., None]:
    names = tuple(_native.FIELDS[family])

    def kernel(descriptor: str, *values: Any) -> None:
        # PyTorch leaves out the defaults at the end. Saying strict=False would slow each call.
        arguments = dict(zip(names, values))  # noqa: B905
        if arguments.get("inputs") is not None:
            input_names = _outline_cached(descriptor)[1]
            arguments["inputs"] = dict(zip(input_names, arguments["inputs"], strict=True))
        _op_for(descriptor, arguments.get(names[0]), names[0]).run(**arguments)

    return kernel


# torch.library.custom_op would add several times the cost of a run.
library = torch.library.Library("kiln", "DEF")
for _family in _native.FIELDS:
    library.define(_schema(_family), tags=[torch.Tag.needs_exact_strides])
    library.impl(_family, _kernel(_family), "CompositeExplicitAutograd")
    torch.library.register_fake(f"kiln::{_family}", lambda *_: None, lib=library)
    _inductor.skip_dispatcher(_family)
