"""Rewrites a function's syntax so that its control flow can see run-time values.

Statements stay in the function's own frame, so scoping is untouched. `_tw` is the namespace in `functions.py`.
"""

import ast
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

N = TypeVar("N", bound=ast.AST)

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_JUMPS = (ast.Return, ast.Break, ast.Continue)

_IF = """
{c} = _tw.Branch(TEST, {names})
if {c}.first: FIRST
{c}.switch()
UPDATE
if {c}.second: SECOND
{c}.finish()
UPDATE
"""
_LOOP = """
{c} = _tw.Loop({names}, ITEMS)
while {c}.advance():
    UPDATE
    START
    BODY
else:
    UPDATE
    OTHERWISE
"""
_FUNCTION = """
{c} = _tw.Function({names})
BODY
return {c}.result()
"""


def _walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes that belong to one function, not to those defined in it."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from _walk_scope((node.iter, *node.ifs))
        elif not isinstance(node, _SCOPES):
            yield from _walk_scope(ast.iter_child_nodes(node))


def _bound_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.MatchAs | ast.MatchStar) and node.name:
            yield node.name


def _expand(template: str, at: ast.AST, **holes: Any) -> list[ast.stmt]:
    """Parses `template`, places it on the line of `at`, and fills each name in capitals with nodes."""

    def fill(node: Any) -> Any:
        if isinstance(node, list):
            filled = [fill(item) for item in node]
            return [leaf for item in filled for leaf in (item if isinstance(item, list) else [item])]
        hole = node.value if isinstance(node, ast.Expr) else node
        if isinstance(hole, ast.Name) and hole.id.startswith("_tw_hole_"):
            return holes[hole.id.removeprefix("_tw_hole_")]
        if isinstance(node, ast.AST):
            for field in node._fields:
                setattr(node, field, fill(getattr(node, field, None)))
            _place(node, at)
        return node

    for name in holes:
        template = template.replace(name, f"_tw_hole_{name}")
    statements: list[ast.stmt] = fill(ast.parse(template).body)
    return statements


def _place(node: N, at: Any) -> N:
    vars(node).update(lineno=at.lineno, end_lineno=at.lineno, col_offset=at.col_offset, end_col_offset=at.col_offset)
    return node


def _helper(name: str, at: ast.AST, *arguments: ast.expr | str) -> ast.expr:
    function = _place(ast.Attribute(_place(ast.Name("_tw", ast.Load()), at), name, ast.Load()), at)
    nodes = [_place(ast.Constant(x), at) if isinstance(x, str) else x for x in arguments]
    return ast.copy_location(ast.Call(function, nodes, []), at)


def _deferred(node: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Lambda(ast.arguments([], [], None, [], [], None, []), node), node)


def _can_defer(*nodes: ast.expr) -> bool:
    """Whether the expressions mean the same inside a lambda."""
    return not any(
        isinstance(node, ast.NamedExpr) or (isinstance(node, ast.Name) and node.id in ("super", "locals"))
        for node in _walk_scope(nodes)
    )


class Rewriter(ast.NodeTransformer):
    """Rewrites one function in place. Those defined inside it get a rewriter each."""

    def __init__(self) -> None:
        self._count = 0
        self._globals: set[str] = set()
        self._function: str | None = None
        self._loop = ""
        self._handlers = self._handlers_at_loop = 0

    def function(self, node: N) -> N:
        """Rewrites the body of a `def` or a `lambda`. A generator is left alone."""
        assert isinstance(node, ast.FunctionDef | ast.Lambda)
        inside = list(_walk_scope(node.body if isinstance(node, ast.FunctionDef) else [node.body]))
        if any(isinstance(child, ast.Yield | ast.YieldFrom) for child in inside):
            return node
        if isinstance(node, ast.Lambda):
            node.body = self.visit(node.body)
            return node
        self._globals = {name for child in inside if isinstance(child, ast.Global) for name in child.names}
        if any(isinstance(child, ast.Return) and child not in node.body for child in inside):
            self._function = self._fresh()
        # A declaration must come before the updates that bind its names.
        declarations: list[ast.stmt] = [child for child in inside if isinstance(child, ast.Global | ast.Nonlocal)]
        body = self._block(node.body)
        if self._function:
            parameters = tuple(child.arg for child in ast.walk(node.args) if isinstance(child, ast.arg))
            template = _FUNCTION.format(c=self._function, names="NAMES")
            names = _place(ast.Constant(parameters), node)  # type: ignore[arg-type]
            body = _expand(template, node, NAMES=names, BODY=self._catching(self._function, node, body))
        node.body = declarations + body
        return node

    def _fresh(self) -> str:
        self._count += 1
        return f"_tw_{self._count}"

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        module = ast.Module(statements, [])
        self.generic_visit(module)
        return module.body

    def _catching(self, construct: str, at: ast.AST, body: list[ast.stmt]) -> list[ast.stmt]:
        return _expand(f"with {construct}: BODY", at, BODY=body)

    def _survey(self, *nodes: ast.AST) -> tuple[tuple[str, ...], bool]:
        """The names that the nodes bind, and whether their end can be unreachable."""
        inside = list(_walk_scope(nodes))
        names = tuple(name for name in dict.fromkeys(_bound_names(inside)) if name not in self._globals)
        return names, any(isinstance(node, (*_JUMPS, ast.While)) for node in inside)

    def _update(self, construct: str, names: tuple[str, ...], at: ast.AST) -> list[ast.stmt]:
        unset = "".join(f"\n    if {name} is _tw.UNSET: del {name}" for name in names)
        return _expand(f"if {construct}.updates is not None:\n    [{', '.join(names)}] = {construct}.take(){unset}", at)

    def _statement(self, template: str, c: str, names: tuple[str, ...], at: ast.AST, **holes: Any) -> list[ast.stmt]:
        constant = _place(ast.Constant(names), at)  # type: ignore[arg-type]
        update = self._update(c, names, at)
        return _expand(template.format(c=c, names="NAMES"), at, NAMES=constant, UPDATE=update, **holes)

    def _test(self, node: ast.expr) -> ast.expr:
        """Rewrites an expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and _can_defer(*node.values[1:]):
            return self._fold(node, [_helper("truth", value, self._test(value)) for value in node.values])
        rewritten: ast.expr = self.visit(node)
        return rewritten

    def _fold(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        result = values.pop()
        for value in reversed(values):
            result = _helper("both" if isinstance(node.op, ast.And) else "either", node, value, _deferred(result))
        return result

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        c = self._fresh()
        names, jumps = self._survey(*node.body, *node.orelse)
        arms = [self._block(arm or [_place(ast.Pass(), node)]) for arm in (node.body, node.orelse)]
        first, second = (self._catching(c, node, arm) if jumps else arm for arm in arms)
        return self._statement(_IF, c, names, node, TEST=self._test(node.test), FIRST=first, SECOND=second)

    def _visit_loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        c = self._fresh()
        names, jumps = self._survey(node.target if isinstance(node, ast.For) else node.test, *node.body)
        if isinstance(node, ast.For):
            items = self.visit(node.iter)
            item: ast.expr = _place(ast.Attribute(_place(ast.Name(c, ast.Load()), node), "item", ast.Load()), node)
            start = [self._named(_place(ast.Assign([node.target], item), node))]
        else:
            items = _place(ast.Attribute(_place(ast.Name("_tw", ast.Load()), node), "UNSET", ast.Load()), node)
            start = _expand(f"if not {c}.test(TEST): continue", node, TEST=self._test(node.test))
        outer = self._loop, self._handlers_at_loop
        self._loop, self._handlers_at_loop = c, self._handlers
        body = self._block(node.body)
        self._loop, self._handlers_at_loop = outer
        otherwise = _expand(f"{c}.require_plain_else()", node) + self._block(node.orelse) if node.orelse else []
        body = self._catching(c, node, body) if jumps else body
        return self._statement(_LOOP, c, names, node, ITEMS=items, START=start, BODY=body, OTHERWISE=otherwise)

    visit_For = visit_While = _visit_loop

    def _visit_loop_jump(self, node: ast.Break | ast.Continue) -> list[ast.stmt]:
        keyword = type(node).__name__.lower()
        return [*_expand(f"{self._loop}.jump({keyword!r}, {self._handlers > self._handlers_at_loop})", node), node]

    visit_Break = visit_Continue = _visit_loop_jump

    def visit_Return(self, node: ast.Return) -> Any:
        self.generic_visit(node)
        if self._function is None:
            return node
        template = f"_tw_result = VALUE\n{self._function}.jump(_tw_result, {self._handlers > 0})\nreturn _tw_result"
        return _expand(template, node, VALUE=node.value or _place(ast.Constant(None), node))

    def _visit_handler(self, node: ast.AST) -> ast.AST:
        self._handlers += 1
        self.generic_visit(node)
        self._handlers -= 1
        return node

    visit_Try = visit_TryStar = visit_With = _visit_handler

    def _visit_declaration(self, node: ast.AST) -> ast.AST:
        return _place(ast.Pass(), node)

    visit_Global = visit_Nonlocal = _visit_declaration

    def _named(self, node: ast.Assign) -> ast.stmt:
        if isinstance(target := node.targets[0], ast.Name):
            node.value = _helper("named", node.value, node.value, target.id)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        self.generic_visit(node)
        return self._named(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not _can_defer(*node.values[1:]):
            return self.generic_visit(node)
        return self._fold(node, [self.visit(value) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _helper("negate", node, self._test(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not _can_defer(node.body, node.orelse):
            return self.generic_visit(node)
        arms = (_deferred(self.visit(arm)) for arm in (node.body, node.orelse))
        return _helper("choose", node, self._test(node.test), *arms)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        chained = len(node.ops) > 1 and _can_defer(*node.comparators)
        self.generic_visit(node)
        if not chained:
            return node
        links: list[ast.expr | str] = []
        for comparison, right in zip(node.ops, node.comparators, strict=True):
            links += [type(comparison).__name__, _deferred(right)]
        return _helper("chain", node, node.left, *links)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if not (isinstance(node.func, ast.Name) and node.func.id == "super"):
            node.func = _helper("callee", node.func, node.func)
        return node

    def _visit_function(self, node: ast.AST) -> ast.AST:
        return Rewriter().function(node)

    visit_FunctionDef = visit_Lambda = _visit_function

    def _leave_alone(self, node: ast.AST) -> ast.AST:
        return node

    visit_ClassDef = visit_AsyncFunctionDef = _leave_alone
