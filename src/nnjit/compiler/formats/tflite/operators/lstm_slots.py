"""Where a recurrent layer has each of its inputs."""

from nnjit.compiler.ops.recurrent import Gate

# Each of these groups has one input for each gate, in the order of `GATES`.
INPUT_WEIGHTS, RECURRENT_WEIGHTS, BIASES, NORM_SCALES = 1, 5, 12, 20
PEEPHOLES: dict[Gate, int] = {"input": 9, "forget": 10, "output": 11}
PROJECTION, PROJECTION_BIAS, HIDDEN, MEMORY = 16, 17, 18, 19
AUXILIARY_WEIGHTS = 24
"""Only in one direction of a bidirectional layer."""

# For each direction, where a bidirectional layer has the inputs of a one-way layer. -1 is an absent one.
LSTM_DIRECTIONS = (
    (0, *range(1, 18), 35, 36, *[-1] * 4, *range(40, 44)),
    (0, *range(18, 35), 37, 38, *[-1] * 4, *range(44, 48)),
)
RNN_DIRECTIONS = ((0, 1, 2, 3, 4, 10), (0, 5, 6, 7, 8, 11))
LSTM_AUXILIARY, RNN_AUXILIARY = 39, 9
