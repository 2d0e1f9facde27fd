from .importance import class_importance as class_importance
from .importance import unit_deletion as unit_deletion
from .importance import unit_features as unit_features
from .importance import unit_importance as unit_importance
