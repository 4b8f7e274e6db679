"""Turns a Python function into one whose control flow can depend on run-time values."""

import ast
import functools
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, ParamSpec, TypeVar

from tilewright.base.bounded import BoundedDict
from tilewright.lang import expressions, flow, tables
from tilewright.lang.origins import is_library
from tilewright.lang.rewrite import NAMESPACE, Rewriter
from tilewright.lang.source import FUTURE_FLAGS, compile_text, definition_of
from tilewright.lang.trace import active

P = ParamSpec("P")
R = TypeVar("R")

_rewritten_code: BoundedDict[tuple[CodeType, str], CodeType | None] = BoundedDict(4096)


def function(python: Callable[P, R]) -> Callable[P, R]:
    """Lets a helper branch and loop on run-time values however it is reached.

    A function that a kernel or another helper calls directly needs no decorator. A property, a constructor or a
    callback does.
    """

    @functools.wraps(python)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> R:
        result: R = (python if active.get() is None else rewritten(python))(*arguments, **keywords)
        return result

    return wrapper


def callee(x: Any) -> Any:
    """Returns the function that rewritten code calls in place of `x`."""
    if isinstance(x, FunctionType):
        return x if is_library(x.__globals__.get("__name__")) else rewritten(x)
    if isinstance(x, MethodType):
        return MethodType(callee(x.__func__), x.__self__)
    if type(x) is functools.partial:
        return functools.partial(callee(x.func), *x.args, **x.keywords)
    if callable(x) and isinstance(call := type(x).__call__, FunctionType):
        return MethodType(callee(call), x)
    return expressions.BUILTINS.get(id(x), x)


def rewritten(python: Any) -> Any:
    """Returns the rewritten twin of a function, or the function itself if its source is not at hand."""
    if not isinstance(python, FunctionType):
        return callee(python)
    code = python.__code__
    if NAMESPACE in code.co_freevars:
        return python
    key = code, code.co_filename
    if (twin := _rewritten_code.get(key, code)) is code:
        twin = _rewritten_code[key] = _rewrite(code, python.__globals__)
    if twin is None:
        return python
    cells = dict(zip(code.co_freevars, python.__closure__ or (), strict=True)) | {NAMESPACE: _NAMESPACE}
    closure = tuple(cells[name] for name in twin.co_freevars)
    result = FunctionType(twin, python.__globals__, python.__name__, python.__defaults__, closure)
    result.__kwdefaults__ = python.__kwdefaults__
    return result


def _rewrite(code: CodeType, module_globals: dict[str, Any]) -> CodeType | None:
    if (found := definition_of(code, module_globals)) is None:
        return None
    node, owner = found
    Rewriter().function(node)
    node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    if isinstance(node, ast.FunctionDef):
        vars(node).update(name="<function>", decorator_list=[], type_params=[])

    # The outer function supplies the free variables. The class keeps private names mangled as they were.
    module = compile_text(f"class {owner}:\n def outer(): pass" if owner else "def outer(): pass", ast.PyCF_ONLY_AST)
    outer = module.body[0].body[0] if owner else module.body[0]
    outer.args.args = [ast.copy_location(ast.arg(name), outer) for name in (NAMESPACE, *code.co_freevars)]
    outer.body = [node if isinstance(node, ast.FunctionDef) else ast.copy_location(ast.Expr(node), node)]
    twin: CodeType = compile(module, code.co_filename, "exec", code.co_flags & FUTURE_FLAGS, dont_inherit=True)
    for _ in range(3 if owner else 2):
        twin = [constant for constant in twin.co_consts if isinstance(constant, CodeType)][-1]
    return twin.replace(co_name=code.co_name, co_qualname=code.co_qualname)


class _Namespace(SimpleNamespace):
    """The namespace of rewritten code. A guard would look inside a plain `SimpleNamespace`."""


_NAMESPACE = CellType(
    _Namespace(
        Branch=flow.Branch,
        Function=flow.Function,
        Loop=flow.Loop,
        both=expressions.both,
        callee=callee,
        caught=expressions.caught,
        chain=expressions.chain,
        choose=flow.choose,
        either=expressions.either,
        indexable=tables.indexable,
        named=expressions.named,
        negate=expressions.negate,
        subject=expressions.subject,
        truth=expressions.truth,
    )
)
