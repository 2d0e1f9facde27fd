"""Programs written against a release keep working, and what it saved opens whole and gives the same numbers."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import netinterp_captum as nc
from netinterp_captum.capture.batch import Batch
from tests.released import surface
from tests.released.problems import PROBLEMS, description, results

RELEASES = sorted(Path(__file__).parent.glob("version*"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def assert_close(found, expected, where):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_close(found[key], value, f"{where}, {key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for one, other in zip(found, expected, strict=True):
            assert_close(one, other, where)
    else:
        wanted = pytest.approx(expected, rel=1e-3, abs=1e-4) if isinstance(expected, float) else expected
        assert found == wanted, where


@each_release
def test_every_name_takes_the_arguments_that_it_took(release):
    today = surface.exports()
    for name, old in recorded(release, "exports").items():
        assert name in today
        if old is None:
            continue
        new = {argument: (kind, default) for argument, kind, default in today[name]}
        positional = [argument for argument, kind, _ in old if kind in POSITIONAL]
        assert [each for each in new if new[each][0] in POSITIONAL][: len(positional)] == positional, name
        for argument, kind, default in old:
            now_kind, now_default = new.pop(argument)
            assert now_kind == kind and default in (None, now_default), (name, argument)
        assert all(default is not None for _, default in new.values()), f"{name} has a new required argument"


@each_release
def test_every_flag_means_what_it_meant(release):
    today = surface.flags()
    old_flags = recorded(release, "flags")
    for name, old in old_flags.items():
        new = today.pop(name)
        assert all(new[key] == old[key] for key in ("place", "nargs", "default")), name
        assert new["required"] <= old["required"] and set(new["choices"]) >= set(old["choices"]), name
    commands = {name.split()[0] for name in old_flags}
    assert not [name for name, new in today.items() if new["required"] and name.split()[0] in commands]


def test_the_class_of_encoded_examples_imports_from_its_released_module():
    problem = PROBLEMS["text"]()
    assert isinstance(problem.fit().encode(problem.data[:1]), Batch)


def test_results_keep_their_attributes():
    problem = PROBLEMS["text"]()
    concepts = problem.fit()
    unit, comparison = concepts.units[0], nc.compare(concepts, problem.data[:1])
    promised = {
        "forward_func layer device_ids modality discovery mask pool": concepts,
        "index neurons name prototypes label_counts label purity top_words quantiles histogram neighbors": unit,
        "index score example position label excerpt profile": unit.prototypes[0],
        "weights bias unit_rows link compress": concepts.units.scorer,
        "results to_dataframe summary agreement": comparison,
        "example target target_name output direction features feature_index scores rankings switching_points "
        "fractions deletion insertion flags calls backward_passes seconds units methods to_dataframe summary "
        "agreement": comparison[0],
        "index name contribution scores prototypes": comparison[0].units[0],
        "inputs args kwargs extra origin main take repeat with_inputs": concepts.encode(problem.data[:1]),
        "units words examples easy hard": nc.audit_shortcuts(concepts, problem.data, problem.labels),
        "score edit_distance lower_bound exact": nc.graph_inconsistency(concepts.graph, concepts.graph),
    }
    assert not [
        name for names, result in promised.items() for name in names.split() if not hasattr(result, name)
    ]


@each_release
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_saved_fit_gives_what_it_gave(release, name, tmp_path):
    """Also once it has been saved again, in today's format."""
    problem, path = PROBLEMS[name](), release / f"{name}.safetensors"
    for _ in range(2):
        concepts = nc.LayerConceptGraph.load(path, problem.model, modality=problem.modality)
        assert_close(description(concepts) | results(concepts, problem), recorded(release, name), name)
        concepts.save(path := tmp_path / "again")
    assert "<html" in nc.write_report(concepts, tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "name", ["default", "paper", "opened", "svd", "text", "bag_of_words", "images", "tabular"]
)
def test_a_new_fit_gives_what_the_first_release_gave(name):
    problem = PROBLEMS[name]()
    if name not in ("paper", "svd"):
        problem.discovery = replace(problem.discovery or nc.GraphCommunities(), directions=False)
    concepts, expected = problem.fit(), recorded(RELEASES[0], name)
    found = description(concepts) | results(concepts, problem)
    if name == "svd":  # A new one has directions, so its "concepts", the first column, go through its codes.
        found["compare"], expected["compare"] = (
            [row[1:] for row in each["compare"]] for each in (found, expected)
        )
    for unit in (*found["units"], *expected["units"]):  # A new one's names are unique.
        del unit["about"][0]
    assert_close(found, expected, name)


@each_release
def test_a_checkpoint_resumes(release, tmp_path):
    problem, rows = PROBLEMS["default"](), []
    expected = description(problem.fit())
    problem.model.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    resumed = problem.fit(batch_size=30, checkpoint=shutil.copy(release / "checkpoint", tmp_path))
    assert_close(description(resumed), json.loads(json.dumps(expected)), "checkpoint")
    assert rows.count(30) == 2  # The half that was missing, and the other half for its prototypes.
