"""The flags of a comparison, in sentences. A flag stays short so that tables can hold it and programs can test it."""

SENTENCES = {
    "no features": "The example has no features, so there is nothing to rank.",
    "not finite": "Its scores hold NaN or infinity, so they rank nothing.",
    "all zeros": "It gave every feature a score of 0, so it ranks nothing.",
    "all equal": "It gave every feature the same score, so it ranks nothing.",
    "no better than random": (
        "Deleting features in its order moves the target less than deleting them in the reverse order, so do not "
        "trust this ranking."
    ),
    "does not add up": (
        "Its scores do not add up to the change in the target, as they should. Give it more steps or samples, or "
        'use "omission".'
    ),
    "mostly outside the units": (
        "Most of the input's effect does not pass through the leading units, so this ranking shows only a small "
        'part of it. Use "balanced" or "omission" to rank the features.'
    ),
    "no usable gradient, so scored by omission": (
        "The model has no usable gradient here, so each feature was scored by removing it."
    ),
}
NO_RULE = "has no rule for "


def explain_flags(flags: str) -> str:
    """What one method's flags, which semicolons divide, mean for the reader."""

    def sentence(flag: str) -> str:
        if flag.startswith(NO_RULE):
            return (
                f"The balanced gradient has no rule for the operations {flag.removeprefix(NO_RULE)}, and used "
                'their plain gradient. Check this ranking against "omission".'
            )
        return SENTENCES.get(flag, flag)

    return " ".join(map(sentence, flags.split("; ")))
