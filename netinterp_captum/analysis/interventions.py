from .steering import intervene as intervene
