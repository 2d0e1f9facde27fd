from . import games

PENALTIES, EXACT_UP_TO = games.PENALTIES, games.EXACT_UP_TO


def ridge(*tensors):  # temporary
    return games.ridge(*(tensor.double().numpy() for tensor in tensors))
