"""The operators of `ai.onnx.ml`: classical models, and the steps of a pipeline around them.

The specification leaves much open, such as the second column of a binary classifier. Exporters are tested
against ONNX Runtime, so its behaviour is the rule there.
"""

from nnjit.compiler.formats.onnx.operators.ml import linear, maps, preprocessing, svm, trees  # noqa: F401
