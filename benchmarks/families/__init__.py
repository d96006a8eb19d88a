"""Models of the kinds in which data decides: what is found, how long a result is, or how often a loop turns.

Nothing here imports nnjit, and a framework is imported only by the export that needs it.
"""

from benchmarks.families import audio, detectors, loops, recommenders, tabular, tensors

MODELS = {
    model.name: model
    for kind in (detectors, audio, recommenders, tabular, loops, tensors)
    for model in kind.MODELS
}
