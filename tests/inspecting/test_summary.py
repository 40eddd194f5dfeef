import torch
from torch import nn

import roundtrip


def network():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, stride=2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 4), nn.Linear(4, 4)
    )
    model[4].weight = model[3].weight
    model[0].requires_grad_(False)
    return model


def shapes(summary):
    return {row.path: row.shapes for row in summary.rows}


def test_the_table():
    assert repr(roundtrip.summary(network(), torch.ones(2, 3, 9, 11))).splitlines() == [
        "Layer    Type               Output            Parameters  Trains",
        "(model)  Sequential         (batch, 4)               136  partly",
        "0        Conv2d             (batch, 4, 4, 5)         112  no",
        "1        AdaptiveAvgPool2d  (batch, 4, 1, 1)           0",
        "2        Flatten            (batch, 4)                 0",
        "3        Linear             (batch, 4)                20  yes",
        "4        Linear             (batch, 4)                20  yes",
        "136 parameters, of which 24 train",
    ]


def test_a_file_needs_no_example_and_no_weights():
    for size, expected in [(9, 4), ("side", None)]:
        file = roundtrip.to_onnx(network(), shapes=[("n", 3, size, 9)])
        assert shapes(roundtrip.summary(file))["0"] == [("n", 4, expected, 4)]


def test_without_inputs_there_are_no_shapes():
    summary = roundtrip.summary(nn.Sequential(network(), nn.LazyLinear(2)))
    assert not any(shapes(summary).values()) and summary.rows[0].parameters == 136


def test_a_model_that_cannot_be_saved():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.numpy().sum() > 0 else x

    assert shapes(roundtrip.summary(nn.Sequential(Branching(4, 2)), torch.ones(3, 4)))["0"] == [(3, 2)]


def test_nested_results_shared_layers_and_wrappers():
    gru, linear = nn.GRU(4, 3, batch_first=True), nn.Linear(4, 4)

    def function(x):
        return {"states": gru(linear(x)), "last": linear(x[:, -1])}

    found = shapes(roundtrip.summary(function, torch.ones(2, 5, 4)))
    assert found["gru"] == [("batch", 5, 3), (1, "batch", 3)] and found["linear"] == [("batch", 5, 4)]
    assert found[""] == [*found["gru"], ("batch", 4)]
    assert shapes(roundtrip.summary(nn.DataParallel(linear), torch.ones(2, 4))) == {"": [("batch", 4)]}


def test_names_stay_text():
    model = nn.Sequential()
    model.add_module("\x1b[2J\n", nn.ReLU())
    assert "\\x1b[2J\\n  ReLU" in repr(roundtrip.summary(model))
