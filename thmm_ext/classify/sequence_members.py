"""Training and scoring one member of a combination, whether it is ours or any other estimator."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import has_fit_parameter

from thmm_ext.classify.sequence import SequenceClassifier
from thmm_ext.classify.sequence_base import positions, read_labels
from thmm_ext.classify.sequence_data import naming
from thmm_ext.emissions.probabilities import log
from thmm_ext.inference.batch import Batch, Float64Array, IndexArray
from thmm_ext.inference.validation import as_array, as_batch

# A forest or a vote of neighbours gives the probability 0 lightly, and in a product that would be a veto.
UNLIKELY = np.log(1e-4)


class Items:
    """`X` as it was given, for other estimators, and checked and packed once for ours."""

    def __init__(self, X: Any, sample_weight: Any = None) -> None:
        if isinstance(X, str | bytes | dict) or not (hasattr(X, "__iter__") or isinstance(X, Batch)):
            raise ValueError(f"X must be an array or a list of sequences, not {type(X).__name__}.")
        self.X = X if hasattr(X, "shape") or isinstance(X, Batch) else list(X)
        shape: Any = getattr(X, "shape", ())
        if isinstance(X, Batch):
            self.lengths = X.lengths
        elif len(shape) > 1:
            self.lengths = np.full(shape[0], shape[1] if len(shape) > 2 else 1)
        else:
            self.lengths = np.array([max(len(x), 1) if hasattr(x, "__len__") else 1 for x in self.X])
        if not len(self):
            raise ValueError("X holds no sequences.")
        stand_in = Batch(np.empty((len(self), 1)), np.arange(len(self) + 1))
        self.weights = as_batch(stand_in, sample_weight=sample_weight).weights

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def batch(self) -> Batch:
        return as_batch(self.X)

    def take(self, rows: IndexArray | None, model: Any) -> Any:
        whole = rows is None or len(rows) == len(self)
        if isinstance(_unwrapped(model), SequenceClassifier):
            return self.batch if rows is None or whole else self.batch.take(rows)
        return self.X if whole else _safe_indexing(self.X, rows)


def trained(
    name: str,
    model: Any,
    items: Items,
    rows: IndexArray,
    classes: np.ndarray,
    places: IndexArray,
    seed: int,
    background: Any,
    calibrated: bool,
) -> Any:
    """A fitted copy of one entry of `models`. One of ours gets the `background`, and is `calibrated` or not."""
    with naming(f"the model {name!r}"):
        if isinstance(model, FrozenEstimator):
            return model
        if is_ours(model) and not isinstance(model, SequenceClassifier):
            model = SequenceClassifier(model)
        if not hasattr(model, "fit") or not (
            hasattr(model, "predict_proba") or hasattr(model, "predict_log_proba")
        ):
            raise ValueError(
                f"A {type(model).__name__} is no sequence model, and no estimator of probabilities."
            )
        model = clone(model, safe=False)
        if isinstance(model, SequenceClassifier) and model.random_state is None:
            model.random_state = seed
        options: dict[str, Any] = {} if items.weights is None else {"sample_weight": items.weights[rows]}
        if options and not has_fit_parameter(model, "sample_weight"):
            raise ValueError("Its fit takes no sample_weight. Leave the weights out, or that model.")
        if isinstance(model, SequenceClassifier):
            model.calibration = model.calibration if calibrated else None
            options["background"] = background
        model.fit(items.take(rows, model), _labels_for(model, classes)[places[rows]], **options)
        return model


def member_scores(
    name: str, model: Any, items: Items, rows: IndexArray | None, classes: np.ndarray, raw: bool
) -> tuple[Float64Array, Any]:
    """(items, classes) log scores and the log priors to add to them. `raw` ones are to be calibrated."""
    with naming(f"the model {name!r}"):
        X, inner, labels = items.take(rows, model), _unwrapped(model), _labels_for(model, classes)
        known = getattr(model, "classes_", labels)
        order = positions(labels.tolist(), np.fromiter(read_labels(known, len(known)), object))
        if len(known) != len(labels) or order.min() < 0:
            raise ValueError(f"It knows the classes {list(known)}, not {labels.tolist()}.")
        if raw and isinstance(inner, SequenceClassifier):
            return inner._explained(X).scores[:, order], log(inner.class_prior_)[order]
        with np.errstate(divide="ignore"):
            logs = hasattr(model, "predict_log_proba")
            scores = as_array(model.predict_log_proba(X)) if logs else log(as_array(model.predict_proba(X)))
        shape = len(items if rows is None else rows), len(classes)
        if scores.shape != shape:
            raise ValueError(f"It gave probabilities of shape {scores.shape}, not {shape}.")
        if not (valid := np.isfinite(scores.max(axis=1))).all():
            i = valid.argmin() if rows is None else rows[valid.argmin()]
            raise ValueError(f"It gave NaN, or 0 for every class, for sequence {i}.")
        scores = scores[:, order].astype(np.float64)
        if raw:
            least = scores.min(axis=1, keepdims=True, where=scores > -np.inf, initial=UNLIKELY)
            scores = np.maximum(scores, least)
        return scores, 0.0


def is_ours(model: Any) -> bool:
    """Whether an entry of `models` is, or will be, a `SequenceClassifier` that the combination trains."""
    sequence_model = isinstance(model, torch.nn.Module) and hasattr(model, "log_probability")
    return sequence_model or isinstance(model, SequenceClassifier)


def _unwrapped(model: Any) -> Any:
    return model.estimator if isinstance(model, FrozenEstimator) else model


def _labels_for(model: Any, classes: np.ndarray) -> np.ndarray:
    """The classes, or their numbers for an estimator that would refuse such labels as tuples."""
    takes_any = isinstance(model, SequenceClassifier | FrozenEstimator)
    return classes if takes_any or classes.dtype.kind not in "Of" else np.arange(len(classes))
