"""Naming what has no words after classes, but only as far as its best examples bear that out."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

from ..base.labels import as_text

# A vision transformer parks attention on a few blank patches, whose rows are far longer than all others.
SINK, SINK_RATIO = "attention sink", 20
SHARED, RAISES = "shared across classes", "raises "
MIN_EXAMPLES = 3
# The share of the examples that one class, or two, must have. Two reach a share more easily by chance.
LEADING_SHARES = (2 / 3, 0.9)


def names_of_labels(
    labels: Mapping[int, Hashable], predictions: Mapping[int, str], class_names: Mapping[int, str]
) -> dict[Hashable, str]:
    """The model's name for each label, or nothing if the labels are not its classes.

    A folder's classes are numbered from 0 whatever the model's are, so they must agree with half of the predictions.
    """
    names: dict[Hashable, str] = {}
    for label in set(labels.values()):
        if type(label) is int and label < 0:  # Data sets mark their unlabelled examples so.
            continue
        if type(label) is int and label in class_names:
            names[label] = class_names[label]
        elif isinstance(label, str) and predictions:
            names[label] = label.split(", ")[0] if label.split(", ")[0] in class_names.values() else label
        elif type(label) is int and not class_names and predictions:
            names[label] = f"class {label}"
        else:
            return {}
    agreements = [
        names[labels[index]] == name for index, name in predictions.items() if labels.get(index) in names
    ]
    return names if 2 * sum(agreements) >= len(agreements) else {}


def class_terms(classes: Iterable[Hashable], n_classes: int) -> tuple[list[str], str]:
    """The one or two classes that most of the examples have. If there are none, what to say instead.

    To name all the ``n_classes`` of the data would say nothing.
    """
    counts = Counter(as_text(name) for name in classes if name is not None and not isinstance(name, float))
    if counts.total() < MIN_EXAMPLES or n_classes < 2:
        return [], ""
    for size, share in enumerate(LEADING_SHARES[: n_classes - 1], 1):
        leaders = dict(counts.most_common(size))
        if sum(leaders.values()) >= share * counts.total():
            return list(leaders), ""
    return [], SHARED
