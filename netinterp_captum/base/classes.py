"""The names of a model's classes, from the labels that its configuration or the user gives them."""

import difflib
from collections import Counter
from collections.abc import Mapping
from typing import Any

MANY_CLASSES = 100

ClassLabels = Mapping[Any, str]  # By the class's number.


def labels_in(config: Any) -> dict[Any, str]:
    return {index: str(label) for index, label in (getattr(config, "id2label", None) or {}).items()}


def configured_names(labels: ClassLabels) -> dict[Any, str]:
    """The names to show, without the placeholders that every configuration has.

    ImageNet's labels are lists of synonyms. Among that many classes, the first stands for the list if it is unique.
    """
    names = {index: label for index, label in labels.items() if label != f"LABEL_{index}"}
    if len(names) <= MANY_CLASSES:
        return names
    firsts = {index: label.split(", ")[0] for index, label in names.items()}
    counts = Counter(firsts.values())
    return {index: first if counts[first] == 1 else names[index] for index, first in firsts.items()}


def class_name(labels: ClassLabels, index: int) -> str:
    return configured_names(labels).get(index, f"class {index}")


def class_index(labels: ClassLabels, name: str) -> int:
    """The class whose label is exactly ``name``, or else has it among its comma-separated names, in any case."""
    spellings = {
        index: {part.strip().casefold() for part in (label, *label.split(","))}
        for index, label in labels.items()
    }
    matches = [index for index, label in labels.items() if label == name]
    if not matches:
        matches = [index for index in labels if name.strip().casefold() in spellings[index]]
    if len(matches) == 1:
        return int(matches[0])
    if matches:
        listed = " and ".join(f"{index} ({labels[index]})" for index in matches)
        raise ValueError(f"{name!r} names the classes {listed}. Give the number of one.")
    if not configured_names(labels):
        raise ValueError(
            f"The model has no class {name!r}, because it has no config.id2label that names its classes. Give the "
            "index of an output, such as 1, or name the classes with "
            'LayerConceptGraph(..., facts={"class_names": names}).'
        )
    known = sorted(set().union(*spellings.values()))
    near = [spelling for spelling in known if name.casefold() in spelling.split()][:5]
    near = near or difflib.get_close_matches(name.casefold(), known)
    if near:
        raise ValueError(f"The model has no class {name!r}. Did you mean {' or '.join(map(repr, near))}?")
    raise ValueError(f"The model has no class {name!r}. Its classes are {list(labels.values())!r:.200}.")
