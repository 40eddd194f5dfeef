"""The tables in docs/operators.md. Run `python -m tests.operators.table` to bring them up to date."""

from pathlib import Path

import onnx

from roundtrip.importers import operators
from roundtrip.importers.frontend import classical_ml, control_flow
from roundtrip.importers.registry import RULES

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARK = "<!-- The rest is generated: python -m tests.operators.table -->"


def stock_rules(domain):
    """The opsets at which each operator gets a new rule, leaving out the rules that tests register."""
    found = {
        operator: sorted(
            since for since, rule in rules.items() if rule.function.__module__.startswith(operators.__name__)
        )
        for (home, operator), rules in RULES.items()
        if home == domain
    }
    return {operator: opsets for operator, opsets in found.items() if opsets}


def standard_schemas():
    """Each standard operator's revisions, oldest first."""
    found = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda item: item.since_version):
        if not schema.domain:
            found.setdefault(schema.name, []).append(schema)
    return dict(sorted(found.items()))


def handling(schemas, rules):
    """The first opset that loads and how, or None."""
    name, first = schemas[0].name, schemas[0].since_version
    if name in rules:
        later = [str(since) for since in rules[name][1:] if since > first]
        return max(first, rules[name][0]), "rule" + f", changed at {', '.join(later)}" * bool(later)
    if name in control_flow.OPERATORS:
        return first, "control flow"
    if name == "Constant":
        return first, "weight or literal"
    if schemas[0].has_function or schemas[0].has_context_dependent_function:
        return first, "ONNX's function body"
    return None


def tables():
    rules, schemas = stock_rules(""), standard_schemas()
    handled = {name: handling(revisions, rules) for name, revisions in schemas.items()}
    loading = {name: how for name, how in handled.items() if how}
    lines = [
        "## Standard operators",
        f"{len(loading)} of the {len(handled)} operators load, up to opset {onnx.defs.onnx_opset_version()}.",
        f"These do not: {', '.join(name for name in handled if name not in loading)}.",
        "\n".join(
            ["| operator | from opset | loads as |", "|---|---|---|"]
            + [f"| {name} | {first} | {how} |" for name, (first, how) in loading.items()]
        ),
        "## Other operators",
        "| domain | operators |\n|---|---|",
    ]
    for domain in sorted({domain for domain, _ in RULES}):
        if names := sorted(name for name in stock_rules(domain) if domain or name not in schemas):
            lines[-1] += f"\n| {domain or 'ai.onnx, but not in the standard'} | {', '.join(names)} |"
    lines[-1] += f"\n| ai.onnx.ml | {', '.join(classical_ml.OPERATORS)}, and ZipMap as an output |"
    return "\n\n".join(lines)


def current_page():
    return f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n\n{tables()}\n"


if __name__ == "__main__":
    PAGE.write_text(current_page())
