"""Rewrites a function's syntax so that its control flow can see run-time values.

Statements stay in the function's own frame, so scoping is untouched. With `tw` the namespace in `functions.py`, and
NAMES a lambda that closes over the variables which the statement binds:

    c = tw.Branch(TEST, NAMES)       c = tw.Loop(NAMES, f, ITEMS)      f = tw.Function(NAMES)
    if c.first:                      while c.advance():                with f:
        with c: BODY                     TARGET = c.item                   ...
    if c.switch():                       with c: BODY                      return f.jump(VALUE)
        with c: ELSE                                                   return f.result()
    c.finish()

The added variables have names that are no identifiers, so they cannot meet the user's.
"""

import ast
from collections.abc import Iterable
from typing import Any, TypeVar

N = TypeVar("N", bound=ast.AST)

NAMESPACE = "<tw>"

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_NAMING = (ast.FunctionDef, ast.ClassDef, ast.MatchAs, ast.MatchStar, ast.ExceptHandler)
_MAY_JUMP = (ast.Return, ast.Break, ast.Continue, ast.While)  # an endless loop also makes what follows unreachable
_LOAD = ast.Load()


def _walk_scope(roots: Iterable[ast.AST]) -> list[ast.AST]:
    """Returns the nodes that belong to one function, not to those defined in it."""
    nodes = list(roots)
    for node in nodes:
        if isinstance(node, ast.comprehension):
            nodes += (node.iter, *node.ifs)
        elif not isinstance(node, (ast.Name, ast.Constant, *_SCOPES)):
            nodes += ast.iter_child_nodes(node)
    return nodes


def _bound_names(nodes: Iterable[ast.AST]) -> list[str | None]:
    """Returns the names that the nodes bind, in the order of the source."""
    binders: list[Any] = [node for node in nodes if _bound_name(node)]
    return [_bound_name(node) for node in sorted(binders, key=lambda node: (node.lineno, node.col_offset))]


def _bound_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    return node.name if isinstance(node, _NAMING) else node.rest if isinstance(node, ast.MatchMapping) else None


def _can_defer(*nodes: ast.expr) -> bool:
    """Returns whether the expressions mean the same inside a lambda."""
    return not any(
        isinstance(node, ast.NamedExpr) or (isinstance(node, ast.Name) and node.id in ("super", "locals"))
        for node in _walk_scope(nodes)
    )


class _At:
    """Makes nodes on the first line of `node`, which is then the line that their errors show."""

    def __init__(self, node: Any) -> None:
        line, column = node.lineno, node.col_offset
        self._position = {"lineno": line, "end_lineno": line, "col_offset": column, "end_col_offset": column}

    def __call__(self, kind: type[N], *fields: Any) -> N:
        return kind(*fields, **self._position)

    def member(self, owner: str, name: str) -> ast.expr:
        return self(ast.Attribute, self(ast.Name, owner, _LOAD), name, _LOAD)

    def call(self, owner: str, name: str, *arguments: ast.expr | str | bool | None) -> ast.expr:
        nodes = [x if isinstance(x, ast.expr) else self(ast.Constant, x) for x in arguments]
        return self(ast.Call, self.member(owner, name), nodes, [])

    def run(self, owner: str, name: str, *arguments: str | bool) -> ast.stmt:
        return self(ast.Expr, self.call(owner, name, *arguments))

    def assign(self, name: str, value: ast.expr) -> ast.stmt:
        return self(ast.Assign, [self(ast.Name, name, ast.Store())], value)

    def deferred(self, value: ast.expr) -> ast.expr:
        return self(ast.Lambda, ast.arguments([], [], None, [], [], None, []), value)

    def closing_over(self, names: Iterable[str | None]) -> ast.expr:
        return self.deferred(self(ast.Tuple, [self(ast.Name, x, _LOAD) for x in dict.fromkeys(names) if x], _LOAD))

    def catching(self, construct: str, body: list[ast.stmt]) -> list[ast.stmt]:
        return [self(ast.With, [ast.withitem(self(ast.Name, construct, _LOAD), None)], body)]


class Rewriter(ast.NodeTransformer):
    """Rewrites one function in place. Those defined inside it get a rewriter each."""

    def __init__(self) -> None:
        self._depth = 0
        self._function = self._loop = ""
        self._handlers = self._handlers_at_loop = 0

    def function(self, node: N) -> N:
        """Rewrites the body of a `def` or a `lambda`. A generator is left alone."""
        assert isinstance(node, ast.FunctionDef | ast.Lambda)
        inside = _walk_scope(node.body if isinstance(node, ast.FunctionDef) else [node.body])
        if any(isinstance(child, ast.Yield | ast.YieldFrom) for child in inside):
            return node
        if isinstance(node, ast.Lambda):
            node.body = self.visit(node.body)
        elif any(isinstance(child, ast.Return) and child not in node.body for child in inside):
            at, f = _At(node), self._fresh()
            self._function = f
            names = at.closing_over(name for x in inside if isinstance(x, ast.Nonlocal) for name in x.names)
            body = at.catching(f, self._block(node.body))
            node.body = [at.assign(f, at.call(NAMESPACE, "Function", names)), *body]
            node.body.append(at(ast.Return, at.call(f, "result")))
        else:
            node.body = self._block(node.body)
        return node

    def _fresh(self) -> str:
        """Names a variable for one statement. Consecutive statements share it, so a long function has few."""
        self._depth += 1
        return f"<{self._depth}>"

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        module = ast.Module(list(statements), [])
        self.generic_visit(module)
        return module.body

    def _test(self, node: ast.expr) -> ast.expr:
        """Rewrites an expression of which only the truth matters."""
        if isinstance(node, ast.BoolOp) and _can_defer(*node.values[1:]):
            return self._fold(node, [_At(x).call(NAMESPACE, "truth", self._test(x)) for x in node.values])
        rewritten: ast.expr = self.visit(node)
        return rewritten

    def _fold(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        at, result = _At(node), values.pop()
        for value in reversed(values):
            result = at.call(
                NAMESPACE, "both" if isinstance(node.op, ast.And) else "either", value, at.deferred(result)
            )
        return result

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        at, c, inside = _At(node), self._fresh(), _walk_scope((*node.body, *node.orelse))
        names = at.closing_over(_bound_names(inside))
        first, second = self._block(node.body), self._block(node.orelse) or [at(ast.Pass)]
        self._depth -= 1
        if any(isinstance(child, _MAY_JUMP) for child in inside):
            # Python allows 20 nested `with`. Of an `elif`, only the closing `finish()` needs one.
            plain = 3 if len(node.orelse) == 1 and isinstance(node.orelse[0], ast.If) else 0
            first, second = at.catching(c, first), second[:plain] + at.catching(c, second[plain:])
        return [
            at.assign(c, at.call(NAMESPACE, "Branch", self._test(node.test), names)),
            at(ast.If, at.member(c, "first"), first, []),
            at(ast.If, at.call(c, "switch"), second, []),
            at.run(c, "finish"),
        ]

    def _visit_loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        at, c = _At(node), self._fresh()
        inside = _walk_scope((node.target if isinstance(node, ast.For) else node.test, *node.body))
        function = at(ast.Name, self._function, _LOAD) if self._function else None
        arguments = [at.closing_over(_bound_names(inside)), function]
        if isinstance(node, ast.For):
            arguments.append(self.visit(node.iter))
            start = self.visit(at(ast.Assign, [node.target], at.member(c, "item")))
        else:
            start = at(ast.If, at.call(c, "test", self._test(node.test)), [at(ast.Pass)], [at(ast.Continue)])
        outer = self._loop, self._handlers_at_loop
        self._loop, self._handlers_at_loop = c, self._handlers
        body = self._block(node.body)
        self._loop, self._handlers_at_loop = outer
        if any(isinstance(child, _MAY_JUMP) for child in inside):
            body = at.catching(c, body)
        otherwise = [at.run(c, "require_plain_else"), *self._block(node.orelse)] if node.orelse else []
        self._depth -= 1
        return [
            at.assign(c, at.call(NAMESPACE, "Loop", *arguments)),
            at(ast.While, at.call(c, "advance"), [start, *body], otherwise),
        ]

    visit_For = visit_While = _visit_loop

    def _visit_loop_jump(self, node: ast.Break | ast.Continue) -> list[ast.stmt]:
        keyword = type(node).__name__.lower()
        return [_At(node).run(self._loop, "jump", keyword, self._handlers > self._handlers_at_loop), node]

    visit_Break = visit_Continue = _visit_loop_jump

    def visit_Return(self, node: ast.Return) -> ast.AST:
        self.generic_visit(node)
        if self._function:
            node.value = _At(node).call(self._function, "jump", node.value, self._handlers > 0)
        return node

    def _visit_handler(self, node: ast.AST) -> ast.AST:
        self._handlers += 1
        self.generic_visit(node)
        self._handlers -= 1
        return node

    visit_Try = visit_TryStar = visit_With = _visit_handler

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.generic_visit(node)
        node.body.insert(0, _At(node).run(NAMESPACE, "caught"))
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        self.generic_visit(node)
        node.subject = _At(node).call(NAMESPACE, "subject", node.subject)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(target := node.targets[0], ast.Name):
            node.value = _At(node).call(NAMESPACE, "named", node.value, target.id)
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not _can_defer(*node.values[1:]):
            return self.generic_visit(node)
        return self._fold(node, [self.visit(value) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _At(node).call(NAMESPACE, "negate", self._test(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not _can_defer(node.body, node.orelse):
            return self.generic_visit(node)
        at = _At(node)
        arms = (at.deferred(self.visit(arm)) for arm in (node.body, node.orelse))
        return at.call(NAMESPACE, "choose", self._test(node.test), *arms)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        overloadable = len(node.ops) == 1 and not isinstance(node.ops[0], ast.Is | ast.IsNot | ast.In | ast.NotIn)
        left_alone = overloadable or not _can_defer(*node.comparators[1:])
        self.generic_visit(node)
        if left_alone:
            return node
        at = _At(node)
        links: list[ast.expr | str] = []
        for comparison, right in zip(node.ops, node.comparators, strict=True):
            links += [type(comparison).__name__, at.deferred(right) if links else right]
        return at.call(NAMESPACE, "chain", node.left, *links)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load) and not isinstance(node.slice, ast.Constant | ast.Slice):
            node.value = _At(node.value).call(NAMESPACE, "indexable", node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _At(node.func).call(NAMESPACE, "callee", node.func)
        return node

    def _visit_function(self, node: ast.AST) -> ast.AST:
        return Rewriter().function(node)

    visit_FunctionDef = visit_Lambda = _visit_function

    def _leave_alone(self, node: ast.AST) -> ast.AST:
        return node

    visit_ClassDef = visit_AsyncFunctionDef = visit_Name = visit_Constant = _leave_alone
