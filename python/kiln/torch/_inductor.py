"""Has Inductor's code call `kiln.torch.run` in place of the custom ops.

Its tensors are plain ones, so PyTorch's dispatcher would only double the host time of a call.
"""

import ast
import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any

from kiln import _native


def skip_dispatcher(family: str) -> None:
    # The table is private. Without it the custom ops serve, and only take longer.
    with contextlib.suppress(ImportError, AttributeError, TypeError):
        from torch._inductor.codegen import custom_extern_kernel_codegen as registry

        writer = registry.CustomCodegen(python=functools.partial(_write_call, family))
        registry.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.kiln.{family}.default"] = writer


def _write_call(family: str, node: Any, write_line: Callable[[Any], None]) -> None:
    from torch._inductor.codegen.wrapper import ExternKernelAllocLine
    from torch._inductor.virtualized import V

    wrapper = V.graph.wrapper_code
    if V.graph.fx_wrapper:  # which builds a graph, and cannot hold text
        write_line(ExternKernelAllocLine(wrapper, node))
        return
    # Each argument's source text.
    texts = dict(zip(("descriptor", *_native.FIELDS[family]), node.codegen_args(), strict=False))
    texts.update(keyword.split("=", 1) for keyword in node.codegen_kwargs())
    descriptor = texts.pop("descriptor")
    texts = {name: text for name, text in texts.items() if text != "None"}
    if "inputs" in texts:
        names = tuple(json.loads(ast.literal_eval(descriptor)).get("inputs", ()))
        texts["inputs"] = f"dict(zip({names!r}, {texts['inputs']}))"
    # Inductor caches this code across releases of Kiln, so it names only what is public.
    wrapper.add_import_once("import kiln.torch")
    keywords = ", ".join(f"{name}={text}" for name, text in texts.items())
    write_line(f"kiln.torch.run({descriptor}, {keywords})")
