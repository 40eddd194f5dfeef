"""Further ways to call a drawn model: optional arguments, flags and methods."""

from hypothesis import strategies as st

from roundtrip.codegen.statements import indent
from roundtrip.testing.layer_strategies import Draw

# A parameter, the lines before and after the model's own `forward`, and a value to pass.
_OPTIONS = [
    (
        "target=None",
        [],
        ["if target is not None:", "    result = result, (target - x).float().mean()"],
        "inputs[0] * 2",
    ),
    ("keep=None", ["if keep is not None:", "    x = x * keep"], [], "inputs[0] > 0"),
    ("backwards=False", ["if backwards:", "    x = x.flip(0)"], [], "True"),
    (
        "state=None",
        ["if state is not None:", "    x = torch.maximum(x, state[0])"],
        [],
        "(inputs[0].flip(0),)",
    ),
]
_METHODS = {
    "predict": "return self({})",
    "features": "return {{'result': super().forward({}), 'rows': x.flatten(1)}}",
}


def with_call_forms(draw: Draw, base: str, parameters: str) -> tuple[list[str], list[str]]:
    """The source of `Calls`, a subclass with further calls, and lines that add those to `options`."""
    chosen = draw(st.lists(st.sampled_from(_OPTIONS), min_size=1, max_size=2, unique_by=lambda item: item[0]))
    methods = draw(st.lists(st.sampled_from(list(_METHODS)), unique=True))
    signature = ", ".join(["self", parameters, *(parameter for parameter, *_ in chosen)])
    body = [line for _, before, _, _ in chosen for line in before]
    body += [
        f"result = super().forward({parameters})",
        *(line for _, _, after, _ in chosen for line in after),
    ]
    lines = [f"def forward({signature}):", *indent([*body, "return result"])]
    for name in methods:
        lines += ["", f"def {name}(self, {parameters}):", *indent([_METHODS[name].format(parameters)])]
    named = f"dict(zip({parameters.split(', ')}, inputs))"
    forms = [f"{named} | dict({parameter.partition('=')[0]}={value})" for parameter, _, _, value in chosen]
    options = [f"options['examples'] = [*options.get('examples', ()), {', '.join(forms)}]"]
    options += [f"options['methods'] = dict.fromkeys({methods}, inputs)"] * bool(methods)
    return [f"class Calls({base}):", *indent(lines), ""], options
