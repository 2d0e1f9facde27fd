"""The two promises: programs that follow the last manual keep working, and what a release saved opens whole."""

import inspect
import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import netinterp_captum as nc
from netinterp_captum.cli.arguments import parser
from netinterp_captum.fitting.checkpoint import Checkpoint
from tests.parts import unit_parts
from tests.released.problems import PROBLEMS, description, results

N_STEPS = 100
FOLDER = Path(__file__).parent
MANUAL = [line for line in (FOLDER / "manual.txt").read_text().splitlines() if line and line[0] != "#"]
COMMANDS = [line for line in MANUAL if line.startswith("netinterp ")]
each_release = pytest.mark.parametrize("release", sorted(FOLDER.glob("version*")), ids=lambda path: path.name)


def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def assert_close(actual, expected, where):
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_close(actual[key], value, f"{where}, {key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for one, other in zip(actual, expected, strict=True):
            assert_close(one, other, where)
    else:
        wanted = pytest.approx(expected, rel=1e-3, abs=1e-4) if isinstance(expected, float) else expected
        assert actual == wanted, where


def assert_directions_are_the_file_s(concepts, path):
    directions = concepts.units.directions
    if path.parent.name == "version1" or path.stem == "paper":
        assert directions is None
    else:
        stored = (tensor[: len(directions)] for tensor in load_file(path).values() if tensor.ndim == 2)
        assert any(torch.equal(tensor, directions) for tensor in stored)
        assert torch.equal(
            concepts.latents.directions[[unit.latents[0] for unit in concepts.units]], directions
        )


def assert_ledgers_fit_the_model(concepts, problem):
    """Each share is the unit's part times the mean gradient on the way from the offset, by a plain hook."""
    example, layer = problem.data[:1], problem.model.get_submodule(problem.layer)
    batch, parts = concepts.encode(example), unit_parts(concepts, example)
    axis, points = 1 if isinstance(problem.modality, nc.Images) else -1, []

    def on_the_way(_, __, output):
        rows = output.detach().movedim(axis, -1)
        alphas = (torch.arange(N_STEPS) + 0.5).view(-1, *[1] * (rows.ndim - 1)) / N_STEPS
        points.append(
            torch.lerp(concepts.units.dictionary.encode(rows[:1]).offset, rows, alphas).requires_grad_()
        )
        return points[0].movedim(-1, axis)

    copies = batch.take(torch.zeros(N_STEPS, dtype=torch.long))
    with layer.register_forward_hook(on_the_way):
        outputs = problem.model(*copies.args, **copies.kwargs)[:, 1]
    gradient = torch.autograd.grad(outputs.sum(), points)[0].mean(0)
    shares = (parts * gradient[..., None, :]).sum(-1).flatten(0, -2).sum(0)
    (ledger,) = concepts.explain(example, target=1)
    assert ledger.shares == pytest.approx(shares.numpy(), abs=0.01 * float(shares.abs().sum()))
    assert ledger.adds_up


@pytest.mark.parametrize("line", [line for line in MANUAL if line not in COMMANDS])
def test_a_documented_name_takes_its_documented_arguments(line):
    by_position, _, by_keyword = line.partition("*")
    name, *positional = by_position.split()
    value = pkgutil.resolve_name(f"netinterp_captum.{name}")
    if positional or by_keyword:
        signature = inspect.signature(value)
        names = [name for name in signature.parameters if name != "self"]
        assert names[: len(positional)] == positional
        n_positional = len(positional) + ("self" in signature.parameters)
        signature.bind(*range(n_positional), **dict.fromkeys(by_keyword.split()))


@pytest.mark.parametrize("line", COMMANDS)
def test_a_documented_command_takes_its_documented_flags(line, capsys):
    _, command, *flags = line.split()
    with pytest.raises(SystemExit):
        parser().parse_args([command, "--help"])
    assert set(flags) <= set(capsys.readouterr().out.replace(",", " ").split())


def test_results_have_their_documented_attributes():
    problem = PROBLEMS["text"]()
    concepts = problem.fit()
    unit, comparison = concepts.units[0], nc.compare(concepts, problem.data[:1])
    documented = {
        "index neurons name prototypes label_counts label purity top_words quantiles histogram neighbors": unit,
        "index score example position label excerpt profile": unit.prototypes[0],
        "adjacency coefficients penalty residuals modularity density n_edges to_networkx to_graphml": concepts.graph,
        "recovered active": concepts.recovery,
        "output base shares remainder delta": concepts.explain(problem.data[:1])[0],
        "to_dataframe summary agreement": comparison,
        "features scores switching_points flags units to_dataframe summary agreement": comparison[0],
        "units words examples easy hard": nc.audit_shortcuts(concepts, problem.data, problem.labels),
        "score edit_distance lower_bound exact": nc.graph_inconsistency(concepts.graph, concepts.graph),
    }
    assert not [
        name for names, result in documented.items() for name in names.split() if not hasattr(result, name)
    ]


@each_release
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_saved_fit_gives_what_it_gave(release, name, tmp_path):
    """Also once it has been saved again, in today's format.

    Before format 4 another coder found the codes. Those ledgers keep their output and base, and must fit the model.
    """
    problem, path, expected = PROBLEMS[name](), release / f"{name}.safetensors", recorded(release, name)
    keeps_codes = int(release.name.removeprefix("version")) >= 4
    if not keeps_codes:
        del expected["codes"], expected["shares"]
        expected["ledgers"] = [entries[:2] for entries in expected["ledgers"]]
    for _ in range(2):
        concepts = nc.LayerConceptGraph.load(path, problem.model, modality=problem.modality)
        actual = description(concepts) | results(concepts, problem)
        if not keeps_codes:
            actual["ledgers"] = [entries[:2] for entries in actual["ledgers"]]
            assert_directions_are_the_file_s(concepts, release / f"{name}.safetensors")
            assert_ledgers_fit_the_model(concepts, problem)
        assert_close(actual, expected, name)
        path = tmp_path / "again"
        concepts.save(path)
    assert "<html" in nc.write_report(concepts, tmp_path / "report.html").read_text(encoding="utf-8")


@each_release
def test_a_checkpoint_resumes(release, tmp_path, monkeypatch):
    problem, noted = PROBLEMS["default"](), []
    path = shutil.copy(release / "checkpoint", tmp_path)
    done = load_file(path)["done"].tolist()
    monkeypatch.setattr(Checkpoint, "note", lambda _, examples, __: noted.extend(examples.tolist()))
    resumed = problem.fit(batch_size=30, checkpoint=path)
    assert done and sorted(done + noted) == list(range(len(problem.data)))
    assert resumed.fitted.n_rows == len(problem.data) and all(unit.prototypes for unit in resumed.units)
