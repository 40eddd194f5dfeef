import numpy as np

from tests.operators.drawing import each_revision
from tests.operators.layers import check_trainable, maybe, real
from tests.operators.runner import run_onnxruntime

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
ACTIVATIONS = {"LSTM": 3, "GRU": 2, "RNN": 1}
LENGTH, BATCH, FEATURES, HIDDEN = 4, 3, 2, 5


def draw(case):
    direction = case.pick("forward", "reverse", "bidirectional")
    ways, rows = 1 + (direction == "bidirectional"), GATES[case.operator] * HIDDEN
    lengths = case.pick(None, None, np.array([2, 4, 1], np.int32), np.full(BATCH, LENGTH, np.int32))
    inputs = [
        real(case, LENGTH, BATCH, FEATURES),
        real(case, ways, rows, FEATURES),
        real(case, ways, rows, HIDDEN) / 3,
    ]
    inputs += [maybe(case, real(case, ways, 2 * rows)), lengths, maybe(case, real(case, ways, BATCH, HIDDEN))]
    if case.operator == "LSTM":
        inputs += [maybe(case, real(case, ways, BATCH, HIDDEN)), maybe(case, real(case, ways, 3 * HIDDEN))]
    settings = {"direction": direction, "hidden_size": HIDDEN, "outputs": len(case.schema.outputs)}
    return inputs, settings | case.flags("linear_before_reset"), ways


@each_revision(*GATES)
def test_usual_activations(case):
    inputs, settings, _ = draw(case)
    check_trainable(case, *inputs, **settings)


@each_revision(*GATES)
def test_other_activations(case):
    inputs, settings, ways = draw(case)
    options = ("Tanh", "Sigmoid", "HardSigmoid", "Softsign", "ScaledTanh")
    names = [case.pick(*options) for _ in range(ways * ACTIVATIONS[case.operator])]
    # onnxruntime's RNN gives each direction a setting, whether or not its activation takes one.
    names = names[:1] * ways if case.operator == "RNN" else names
    settings |= {"activation_alpha": [0.3] * len(names), "activation_beta": [0.4] * len(names)}
    settings |= case.flags("input_forget") | {"clip": maybe(case, 0.8), "activations": names}
    check_trainable(case, *inputs, **settings)


@each_revision(*GATES)
def test_sequence_of_no_steps_gives_zeros(case):
    inputs, settings, _ = draw(case)
    inputs[4] = np.array([0, 4, 2], np.int32)
    case.check(*inputs, **settings)


@each_revision(*GATES)
def test_batch_first(case):
    # onnxruntime has only the usual layout, so it is given that.
    inputs, settings, _ = draw(case)

    def swapped(values):
        return [
            value.swapaxes(0, 1) if i in (0, 5, 6) and value is not None else value
            for i, value in enumerate(values)
        ]

    def judge(model, feeds):
        node = model.graph.node[0]
        next(item for item in node.attribute if item.name == "layout").i = 0
        for declared in model.graph.input:
            declared.type.tensor_type.ClearField("shape")
        y, *states = run_onnxruntime(model, {name: value for name, value in zip(node.input, inputs) if name})
        return [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]

    if case.opset >= 14:
        case.check(*swapped(inputs), layout=1, judge=judge, **settings)
