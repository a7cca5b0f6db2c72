"""The Python expressions in a formula: which columns they read, and what they must remember."""

import ast
from typing import Any

import numpy as np

_MODULES = ("np", "contr")


def columns_read(factor: Any) -> set[str]:
    """The names that one of formulaic's factors looks up as data.

    `required_variables` would drop a column named like a transform, and those inside `bs(…)`.
    """
    if factor.eval_method.value != "python":
        return {factor.expr} if factor.eval_method.value == "lookup" else set()
    return _names(*_parse(factor.expr))


def with_summaries_fixed(terms: Any, frame: Any) -> tuple[Any, dict[str, Any], dict[str, str]]:
    """A formula in which summaries such as `x.mean()` keep their values in the training `frame`.

    Also gives those values by their new names, and each changed factor's original text.
    """
    import formulaic
    from formulaic.parser.types import Factor, Term
    from formulaic.transforms import TRANSFORMS

    summaries: dict[str, Any] = {}
    originals: dict[str, str] = {}

    def fixed(factor: Any) -> Any:
        if factor.eval_method.value != "python":
            return factor
        tree, aliases = _parse(factor.expr)
        scope = (
            TRANSFORMS | dict(frame.items()) | {new: frame.get(old) for new, old in aliases.items()}
        )

        class Fix(ast.NodeTransformer):
            def visit_Call(self, node: ast.Call) -> ast.AST:
                if (
                    not _names(node, aliases) & set(frame)
                    or (value := _number(node, scope)) is None
                ):
                    return self.generic_visit(node)
                name = f"_summary_{ast.unparse(node).encode().hex()}"
                summaries[name] = value
                return ast.Name(name)

            def visit_Name(self, node: ast.Name) -> ast.AST:
                return ast.Name(f"`{aliases[node.id]}`") if node.id in aliases else node

        text = ast.unparse(Fix().visit(tree))
        if not any(name in text for name in summaries):
            return factor
        originals[text] = factor.expr
        return Factor(text, eval_method="python")

    terms = [Term(map(fixed, term.factors)) for term in terms]
    return formulaic.SimpleFormula(terms), summaries, originals


def _parse(expression: str) -> tuple[ast.AST, dict[str, str]]:
    """The syntax tree, and the names in backticks by their stand-ins."""
    from formulaic.utils.code import sanitize_variable_names

    aliases: dict[str, str] = {}
    return ast.parse(sanitize_variable_names(expression, {}, aliases), mode="eval"), aliases


def _names(tree: ast.AST, aliases: dict[str, str]) -> set[str]:
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    code = [call.func for call in calls]
    code += [
        x.value for x in nodes if isinstance(x, ast.Attribute) and ast.unparse(x.value) in _MODULES
    ]
    quoted = [x for call in calls if ast.unparse(call.func) == "Q" for x in call.args]
    return {aliases.get(x.id, x.id) for x in nodes if isinstance(x, ast.Name) and x not in code} | {
        str(x.value) for x in quoted if isinstance(x, ast.Constant)
    }


def _number(call: ast.Call, scope: dict[str, Any]) -> Any:
    """What a call in the user's formula gives, if that is a single number."""
    try:
        with np.errstate(all="ignore"):
            value = eval(compile(ast.Expression(call), "<formula>", "eval"), dict(scope))
    except Exception:  # formulaic evaluates it next, and explains any failure.
        return None
    return value if isinstance(value, int | float | np.number) else None
