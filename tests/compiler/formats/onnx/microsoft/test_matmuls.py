import numpy as np

from tests.compiler.formats.onnx.microsoft.support import Case, each, f

ACTIVATIONS = {
    **{name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
    **{name: {"activation_alpha": 0.3} for name in ("Celu", "Elu", "LeakyRelu", "ThresholdedRelu")},
    **{
        name: {"activation_alpha": 0.3, "activation_beta": 0.6}
        for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")
    },
    "Selu": {"activation_alpha": 0.3, "activation_gamma": 1.1},
}

CASES = [
    Case("FusedMatMul", f(2, 4, 3), f(2, 5, 4), alpha=0.5, transA=1, transB=1),
    Case("FusedMatMul", f(3, 2, 4), f(4, 2, 5), transBatchA=1, transBatchB=1),
    Case("TransposeMatMul", f(4), f(3, 4), transA=1, transB=1),
    *(
        Case("FusedGemm", f(3, 4), f(5, 4), f(5), transB=1, activation=name, **numbers)
        for name, numbers in ACTIVATIONS.items()
    ),
    Case("MatMulInteger16", np.int16(9000 * f(2, 3, 4)), np.int16(9000 * f(4, 5))),
]


@each(CASES)
def test_operator(case, way):
    case.check(way)
