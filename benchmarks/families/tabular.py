"""scikit-learn pipelines and boosted trees, trained on random tables."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.families.model import Model, normal

_FEATURES = 30
_NUMBERS, _WORDS = [f"n{i}" for i in range(8)], [f"c{i}" for i in range(4)]
_OPSETS = {"": 18, "ai.onnx.ml": 3}


def _table(rows):
    """Return features, and a noisy target that depends on most of them."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, _FEATURES), np.float32)
    return x, np.sin(x) @ rng.standard_normal(_FEATURES) + x[:, 0] * x[:, 1] + rng.standard_normal(rows)


def _save_trees(convert, model, path):
    from onnxmltools.convert.common.data_types import FloatTensorType

    converted = convert(model, initial_types=[("X", FloatTensorType([None, _FEATURES]))])
    Path(path).write_bytes(converted.SerializeToString())


def trained_lightgbm():
    """500 trees of 31 leaves, which grow to uneven depths."""
    from lightgbm import LGBMRegressor

    return LGBMRegressor(n_estimators=500, n_jobs=1, verbose=-1).fit(*_table(5000))


def lightgbm(path):
    from onnxmltools import convert_lightgbm

    _save_trees(convert_lightgbm, trained_lightgbm(), path)


def xgboost(path):
    """A classifier of 300 trees of depth 6."""
    from onnxmltools import convert_xgboost
    from xgboost import XGBClassifier

    x, y = _table(5000)
    model = XGBClassifier(n_estimators=300, max_depth=6, learning_rate=0.05, n_jobs=1).fit(x, y > 0)
    _save_trees(convert_xgboost, model, path)


def svm(path):
    """An SVC with an RBF kernel, five classes and probabilities, after a scaler."""
    from skl2onnx import to_onnx
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    x, _ = _table(1000)
    model = make_pipeline(StandardScaler(), SVC(probability=True, random_state=0))
    model.fit(x, np.digitize(x[:, :5].sum(1), [-2, -0.6, 0.6, 2]))
    converted = to_onnx(model, x[:1], options={id(model[-1]): {"zipmap": False}}, target_opset=_OPSETS)
    Path(path).write_bytes(converted.SerializeToString())


def tabular_pipeline(path):
    """With skl2onnx's defaults: numeric and string columns, a linear model and ZipMap."""
    import pandas as pd
    from skl2onnx import to_onnx
    from sklearn.compose import ColumnTransformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    table = pd.DataFrame({name: x[:, 0] for name, x in _columns(np.random.default_rng(0), 1000).items()})
    table = table.astype(dict.fromkeys(_WORDS, object))
    steps = [
        ("n", make_pipeline(SimpleImputer(), StandardScaler()), _NUMBERS),
        ("c", OneHotEncoder(), _WORDS),
    ]
    model = make_pipeline(ColumnTransformer(steps), LogisticRegression()).fit(table, 1 * (table["n0"] > 0))
    Path(path).write_bytes(to_onnx(model, table[:1], target_opset=_OPSETS).SerializeToString())


def _columns(rng, rows):
    categories = np.array([f"v{i}" for i in range(12)], object)
    numbers = {name: rng.standard_normal((rows, 1), np.float32) for name in _NUMBERS}
    return numbers | {name: rng.choice(categories, (rows, 1)) for name in _WORDS}


MODELS = [
    *(
        Model(f"{export.__name__}_{rows}", export, normal(X=(rows, _FEATURES)))
        for export in (lightgbm, xgboost)
        for rows in (1, 1000)
    ),
    Model("svm", svm, normal(X=(100, _FEATURES))),
    Model("tabular_pipeline", tabular_pipeline, partial(_columns, rows=16)),
]
