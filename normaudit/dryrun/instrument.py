"""Compiles the user's files so that a script carries on past what a dry run cannot do.

Each statement that fails binds its names to placeholders, and each loop asks whether to go on. The generated code calls
the `Runtime` found under the builtin name `RUNTIME`. Lines and columns stay as they are in the source.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Iterator

from normaudit.project.outline import Function, last_name, statements

RUNTIME = "__normaudit__"
_TEMPORARY = "__normaudit_value__"
_LEFT_ALONE = (ast.Global, ast.Nonlocal, ast.Pass, ast.Break, ast.Continue)


def instrument(tree: ast.Module, watched: Collection[str]) -> ast.Module:
    """`watched` names the functions whose calls and results the runtime wants to see."""
    tree.body = _Rewriter(watched).block(follow_placeholders(tree).body, top=True)
    return ast.fix_missing_locations(tree)


def note_coverage(tree: ast.Module, file: str) -> ast.Module:
    """Has each statement put its line in the runtime's `ran`, with whether it lies in an exception handler."""
    for node in [tree, *_statements_in(tree)]:
        for name in ("body", "orelse", "finalbody") if not isinstance(node, ast.ClassDef) else ():
            block = []
            for part in getattr(node, name, ()):
                line = ast.Subscript(
                    _runtime("ran"), ast.Tuple([ast.Constant(file), ast.Constant(part.lineno)], ast.Load()), ast.Store()
                )
                mark = _at(part, ast.Assign([line], ast.Constant(isinstance(node, ast.ExceptHandler))))
                block += [part] if _is_inert(part) else [mark, part]
            if block:
                setattr(node, name, block)
    return tree


def _is_inert(node: ast.stmt) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or isinstance(node, _LEFT_ALONE) or getattr(node, "module", None) == "__future__"


def follow_placeholders[Node: ast.AST](tree: Node) -> Node:
    """Routes the built-ins and operators that would lose sight of a placeholder through the runtime."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            if node.func.id in ("int", "float", "len", "round") and len(node.args) == 1:
                node.func, node.args = _at(node.func, _runtime("converted")), [node.func, *node.args]
            elif node.func.id == "range":
                for position, bound in enumerate(node.args):
                    is_start = position == 0 and len(node.args) > 1
                    if not isinstance(bound, ast.Constant | ast.Starred) and (is_start or bound is node.args[-1]):
                        node.args[position] = _at(bound, _call("start" if is_start else "count", bound))
        elif isinstance(node, ast.BinOp) and not isinstance(node.right, ast.Constant):
            scales = isinstance(node.op, ast.Mult) and type(getattr(node.left, "value", None)) is float
            if scales or isinstance(node.op, ast.Div):
                node.left = _at(node.left, _call("operand", node.left))
    return tree


def guarded_lines(tree: ast.Module) -> list[tuple[int, int, frozenset[str]]]:
    """The line ranges of `try` bodies, each with the exception names that it handles."""
    ranges = []
    for node in _statements_in(tree):
        if isinstance(node, ast.Try) and node.handlers:
            kinds = [h.type for h in node.handlers if not isinstance(h.body[-1], ast.Raise)]
            listed = (part for kind in kinds for part in (kind.elts if isinstance(kind, ast.Tuple) else [kind]))
            names = frozenset(last_name(part) if part else "Exception" for part in listed)
            ranges.append((node.body[0].lineno, node.body[-1].end_lineno or node.lineno, names))
    return ranges


def _statements_in(node: ast.AST) -> Iterator[ast.AST]:
    for name in ("body", "handlers", "orelse", "finalbody", "cases"):
        for part in getattr(node, name, ()):
            yield part
            yield from _statements_in(part)


def _at[Node: ast.AST](source: ast.AST, node: Node) -> Node:
    """Its generated parts inherit the position, in one pass at the end."""
    return ast.copy_location(node, source)


def _runtime(name: str) -> ast.Attribute:
    return ast.Attribute(ast.Name(RUNTIME, ast.Load()), name, ast.Load())


def _call(name: str, *args: ast.expr | str | None) -> ast.Call:
    return ast.Call(_runtime(name), [a if isinstance(a, ast.expr) else ast.Constant(a) for a in args], [])


def _assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _targets(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Tuple | ast.List):
        return [target for part in node.elts for target in _targets(part)]
    if isinstance(node, ast.Starred):
        return _targets(node.value)
    if isinstance(node, ast.Assign):
        return [target for part in node.targets for target in _targets(part)]
    if isinstance(node, ast.AnnAssign | ast.AugAssign) and node.value:
        return _targets(node.target)
    return [node] if isinstance(node, ast.Name | ast.Attribute) else []


class _Rewriter:
    def __init__(self, watched: Collection[str]) -> None:
        self.watched = watched

    def block(self, body: list[ast.stmt], top: bool = False) -> list[ast.stmt]:
        return [_at(node, new) if new is not node else node for node in body for new in self.statement(node, top)]

    def statement(self, node: ast.stmt, top: bool) -> list[ast.stmt]:
        if _is_inert(node):
            return [node]
        if isinstance(node, ast.Import | ast.ImportFrom):
            return self.imports(node)
        if isinstance(node, ast.ClassDef | Function):
            return self.definition(node, top)
        if isinstance(node, ast.If):
            return self.branch(node, top)
        if isinstance(node, ast.For) or (isinstance(node, ast.While) and not node.orelse):
            return self.loop(node, top)
        if isinstance(node, ast.With):
            return self.context(node, node.items, top)
        if isinstance(node, ast.Try):
            for holder in (node, *node.handlers):
                for part in ("body", "orelse", "finalbody"):
                    if getattr(holder, part, None):
                        setattr(holder, part, self.block(getattr(holder, part), top))
            return [node]
        return [self.forgiven(node)]

    def forgiven(self, node: ast.stmt, recovery: list[ast.stmt] | None = None) -> ast.stmt:
        if recovery is None:
            recovery = (
                [ast.Return(_call("placeholder", "result"))] if isinstance(node, ast.Return) else self.rebind(node)
            )
        check = ast.If(ast.UnaryOp(ast.Not(), _call("forgive")), [ast.Raise(None, None)], [])
        return _at(node, ast.Try([node], [ast.ExceptHandler(_runtime("errors"), None, [check, *recovery])], [], []))

    def rebind(self, node: ast.stmt) -> list[ast.stmt]:
        """`model = wrap(model)` keeps the old value if `wrap` fails. Any other target becomes a placeholder."""
        recovery: list[ast.stmt] = []
        for target in _targets(node):
            text = ast.unparse(target)
            fresh = ast.Assign([target], _call("placeholder", text))
            value = getattr(node, "value", node)
            if isinstance(node, ast.AugAssign) or any(
                isinstance(n, type(target)) and last_name(n) == last_name(target) and ast.unparse(n) == text
                for n in ast.walk(value)
            ):
                current = ast.parse(text, mode="eval").body
                for part in ast.walk(current):
                    ast.copy_location(part, node)
                kept = ast.Assign([target], _call("keep", current, text))
                recovery.append(self.quietly(kept, [self.quietly(fresh, [ast.Pass()])]))
            else:
                recovery.append(fresh if isinstance(target, ast.Name) else self.quietly(fresh, [ast.Pass()]))
        value = getattr(node, "value", None)
        if isinstance(node, ast.Assign | ast.Expr) and isinstance(value, ast.Call) and _has_computed_argument(value):
            again = (
                ast.Assign(node.targets, _call("retry")) if isinstance(node, ast.Assign) else ast.Expr(_call("retry"))
            )
            return [self.quietly(again, recovery or [ast.Pass()])]
        return recovery

    @staticmethod
    def quietly(node: ast.stmt, otherwise: list[ast.stmt]) -> ast.stmt:
        return ast.Try([node], [ast.ExceptHandler(_runtime("errors"), None, otherwise)], [], [])

    def evaluate(self, value: ast.expr) -> ast.stmt:
        return self.forgiven(_at(value, _assign(_TEMPORARY, value)))

    def imports(self, node: ast.Import | ast.ImportFrom) -> list[ast.stmt]:
        result = []
        for alias in node.names:
            single: ast.stmt
            if isinstance(node, ast.Import):
                single, module = ast.Import([alias]), alias.name
                path = alias.name if alias.asname else alias.name.split(".")[0]
                name = alias.asname or path
            else:
                single, module = (
                    ast.ImportFrom(node.module, [alias], node.level),
                    "." * node.level + (node.module or ""),
                )
                path, name = f"{module}.{alias.name}", alias.asname or alias.name
            recovery: list[ast.stmt] = [] if name == "*" else [_assign(name, _call("missing", path))]
            attempt = ast.If(_call("withholds", module), recovery or [ast.Pass()], [single])
            guarded = self.forgiven(_at(node, attempt), recovery)
            if getattr(node, "is_lazy", False):  # the project's own modules may import each other, and rely on it
                lazy = copy.copy(node)
                lazy.names = [alias]
                guarded = ast.If(_call("is_own", module), [lazy], [guarded])
            result.append(guarded)
        return result

    def definition(self, node: ast.ClassDef | Function, top: bool) -> list[ast.stmt]:
        if isinstance(node, ast.ClassDef):
            self.class_body(node)
        else:
            node.body = self.block(node.body)
        result = [self.forgiven(node, [_assign(node.name, _call("missing", node.name))])]
        if top and node.name in self.watched and not isinstance(node, ast.ClassDef):
            result.append(_assign(node.name, _call("watch", ast.Name(node.name, ast.Load()))))
        return result

    def class_body(self, node: ast.ClassDef) -> None:
        methods = [part for part in node.body if isinstance(part, ast.FunctionDef)]
        is_model = any(method.name == "forward" for method in methods)
        for method in methods:
            # Callers of special methods and properties rely on their exceptions.
            protocol = method.name.startswith("__") and method.name not in (
                "__init__",
                "__call__",
                "__iter__",
                "__post_init__",
            )
            is_property = any("property" in last_name(d) for d in method.decorator_list)
            if not (protocol or is_property or (is_model and method.name in ("__init__", "forward"))):
                method.body = self.block(method.body)
            elif method.name == "forward":  # a sampler's, for one, is the script's work and not a model's
                for loop in (part for part in method.body if isinstance(part, ast.For)):
                    loop.iter = _at(loop.iter, _call("loop", loop.iter))
        if any(last_name(decorator) == "dataclass" for decorator in node.decorator_list):
            for part in node.body:
                if isinstance(part, ast.AnnAssign) and isinstance(part.value, ast.Call):
                    part.value = _at(part.value, _call("field_default", part.value))
        # A class of settings may ask git or the environment for one of them.
        node.body = [self.forgiven(part) if _assigns_a_call(part) else part for part in node.body]

    def branch(self, node: ast.If, top: bool) -> list[ast.stmt]:
        choices = _assigned_in_every_branch(node)
        match node.test:
            case ast.Compare(ast.Name() | ast.Attribute(ast.Name()) as member, [ast.In() | ast.NotIn()], [container]):
                node.test.comparators = [_at(container, _call("among", member, container))]
        test = self.evaluate(_periodic(node.test))
        node.test = _at(node.test, ast.Name(_TEMPORARY, ast.Load()))
        node.body, node.orelse = self.block(node.body, top), self.block(node.orelse, top)
        bind = [self.quietly(ast.Expr(ast.Name(n, ast.Load())), [_assign(n, _call("placeholder", n))]) for n in choices]
        return [test, node, *bind]

    def loop(self, node: ast.For | ast.While, top: bool) -> list[ast.stmt]:
        value = ast.Name(_TEMPORARY, ast.Load())
        head: list[ast.stmt]
        if isinstance(node, ast.For):
            before, items = [self.evaluate(node.iter)], _call("loop", value)
            head = [self.forgiven(_at(node.target, ast.Assign([node.target], value)))]
        else:
            before, items = [], _call("loop")
            counted = (
                _assign(name, _call("counter", value, ast.Name(name, ast.Load()))) for name in _counters(node)[:1]
            )
            head = [
                *(self.quietly(one, [ast.Pass()]) for one in counted),
                self.evaluate(node.test),
                ast.If(ast.UnaryOp(ast.Not(), value), [ast.Break()], []),
            ]
        body = [*head, *self.block(node.body, top)]
        return [*before, ast.For(ast.Name(_TEMPORARY, ast.Store()), items, body, self.block(node.orelse, top))]

    def context(self, node: ast.With, items: list[ast.withitem], top: bool) -> list[ast.stmt]:
        body = self.context(node, items[1:], top) if items[1:] else self.block(node.body, top)
        entered = ast.withitem(_call("enter", ast.Name(_TEMPORARY, ast.Load())), items[0].optional_vars)
        return [self.evaluate(items[0].context_expr), _at(node, ast.With([entered], body))]


def _periodic(test: ast.expr) -> ast.expr:
    match test:
        case ast.BoolOp():
            test.values = list(map(_periodic, test.values))
        case ast.Compare(ast.BinOp(count, ast.Mod()), [ast.Eq()]) | ast.UnaryOp(ast.Not(), ast.BinOp(count, ast.Mod())):
            if not any(isinstance(part, ast.Call | ast.NamedExpr | ast.JoinedStr) for part in ast.walk(count)):
                # A loop's own counter jumps to the multiples by itself. `+` makes a plain number of it.
                is_multiple = not isinstance(test, ast.Compare) or getattr(test.comparators[0], "value", None) == 0
                return _at(test, _call("periodic", test, count if is_multiple else ast.UnaryOp(ast.UAdd(), count)))
    return test


def _counters(loop: ast.While) -> list[str]:
    """The variables that a loop adds 1 to on each turn."""
    steps = (node for node in loop.body if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add))
    return [s.target.id for s in steps if isinstance(s.target, ast.Name) and getattr(s.value, "value", None) == 1]


def _assigns_a_call(node: ast.stmt) -> bool:
    value = node.value if isinstance(node, ast.Assign | ast.AnnAssign) else None
    return value is not None and any(isinstance(part, ast.Call) for part in ast.walk(value))


def _has_computed_argument(call: ast.Call) -> bool:
    arguments = (*call.args, *(keyword.value for keyword in call.keywords))
    return any(not isinstance(argument, ast.Constant) for argument in arguments)


def _assigned_in_every_branch(node: ast.If) -> list[str]:
    """Names that a chain of choices sets. They must exist even if a placeholder matched none of the choices."""
    if not node.orelse:
        return []
    first = {t.id for part in statements(node.body) for t in _targets(part) if isinstance(t, ast.Name)}
    rest = {t.id for part in statements(node.orelse) for t in _targets(part) if isinstance(t, ast.Name)}
    return sorted(first if isinstance(node.orelse[-1], ast.Raise) else first & rest)
