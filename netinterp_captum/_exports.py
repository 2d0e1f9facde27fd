"""The public names. Each is a promise to programs outside the project."""

from .analysis.circuits.flow import unit_flow
from .analysis.circuits.tracing import trace
from .analysis.comparison import compare
from .analysis.counterfactuals import minimal_flip
from .analysis.diagnosis import diagnose
from .analysis.erasure import erase
from .analysis.history import GraphHistory
from .analysis.importance import class_importance, unit_deletion, unit_features, unit_importance
from .analysis.layers import fit_layers, list_layers, load_layers
from .analysis.matching import match_units
from .analysis.quality.measures import evaluate, probe
from .analysis.shortcuts import audit_shortcuts
from .analysis.steering import intervene, steering_curve
from .concept_graph import LayerConceptGraph
from .discovery.arrays import find_units
from .discovery.autoencoders.latents import Latents
from .discovery.communities import GraphCommunities
from .discovery.decomposition import SVD, Decomposition
from .evaluation.consistency import graph_inconsistency, isomorphic
from .explain.continuation import Continuation
from .explain.substitutes import Substitutes
from .explain.targets import Structured, Tag, Target, Token, Versus
from .graph import NeighborhoodLasso, neighborhood_lasso, synthetic_graph
from .modalities import BagOfWords, Features, Images, Modality, Tabular, Text
from .model.layer import Site
from .units.concept_units import ConceptUnits
from .units.excerpts import Excerpt
from .viz import write_circuit, write_report

__all__ = [
    "SVD",
    "BagOfWords",
    "ConceptUnits",
    "Continuation",
    "Decomposition",
    "Excerpt",
    "Features",
    "GraphCommunities",
    "GraphHistory",
    "Images",
    "Latents",
    "LayerConceptGraph",
    "Modality",
    "NeighborhoodLasso",
    "Site",
    "Structured",
    "Substitutes",
    "Tabular",
    "Tag",
    "Target",
    "Text",
    "Token",
    "Versus",
    "audit_shortcuts",
    "class_importance",
    "compare",
    "diagnose",
    "erase",
    "evaluate",
    "find_units",
    "fit_layers",
    "graph_inconsistency",
    "intervene",
    "isomorphic",
    "list_layers",
    "load_layers",
    "match_units",
    "minimal_flip",
    "neighborhood_lasso",
    "probe",
    "steering_curve",
    "synthetic_graph",
    "trace",
    "unit_deletion",
    "unit_features",
    "unit_flow",
    "unit_importance",
    "write_circuit",
    "write_report",
]
