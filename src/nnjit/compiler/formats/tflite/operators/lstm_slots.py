"""Where an LSTM has each of its inputs."""

from nnjit.compiler.ops.recurrent import Gate

# Each of these groups has one input for each gate, in the order of `GATES`.
INPUT_WEIGHTS, RECURRENT_WEIGHTS, BIASES, NORM_SCALES = 1, 5, 12, 20
PEEPHOLES: dict[Gate, int] = {"input": 9, "forget": 10, "output": 11}
PROJECTION, PROJECTION_BIAS, HIDDEN, MEMORY = 16, 17, 18, 19
