"""One architecture's fit, codes, attributions, ledgers and comparison, against plain hooks on single examples."""

import traceback
import warnings

import numpy as np
import torch

from netinterp_captum import Images, LayerConceptGraph, Text, compare
from netinterp_captum.model.replay import Replayer

from .architectures import WORDS, tokenizer


class Warned(Exception):
    """It counts as a refusal."""


def close(found, expected, what, tolerance=5e-3):
    found, expected = (torch.as_tensor(np.asarray(each), dtype=torch.float64) for each in (found, expected))
    assert found.shape == expected.shape, f"{what}: shape {tuple(found.shape)}, not {tuple(expected.shape)}"
    error = float((found - expected).norm())
    assert error <= tolerance * float(expected.norm()) + 2e-5, (
        f"{what}: off by {error:.2g} of {expected.norm():.2g}"
    )


def margin(scores, intact):
    """The lead of the intact winner over the intact runner-up, summed over any positions."""
    return -scores.gather(-1, intact.topk(2).indices).diff().sum()


class Oracle:
    """Runs one example as its tokenizer encodes it, with a plain hook on the layer."""

    def __init__(self, architecture, concepts, example):
        self.task, self.model, self.concepts = architecture.task, concepts.forward_func, concepts
        if architecture.takes_pictures:
            self.inputs = {"pixel_values": example[None]}
        else:
            encode, texts = concepts.modality.tokenizer, (example,) if isinstance(example, str) else example
            target = {"text_target": texts[1]} if self.task == "sequence_to_sequence" else {}
            self.inputs = dict(encode(*texts[: 1 if target else 2], **target, return_tensors="pt"))
        if (
            architecture.model_type == "rwkv"
        ):  # Its cache is updated in place, which breaks the backward pass.
            self.inputs["use_cache"] = False
        self.intact, self.rows = self.run()

    def run(self, edit=lambda rows: rows, **changes):
        """The output, and the layer as ``(*positions, neurons)``."""
        site, width, seen = self.concepts.fitted.hook_point.layer.site, self.concepts.units.n_neurons, []

        def visit(values):
            seen.append(None)
            if len(seen) - 1 != (site.call or 0):
                return values
            own = values[0] if isinstance(values, tuple | list) else values
            own = own if isinstance(own, torch.Tensor) else own[0]
            axis = -1 if own.shape[-1] == width else 1
            rows = own.movedim(axis, -1)
            seen[-1] = edit(rows.squeeze(0 if len(rows) == 1 else 1).clone())
            new = seen[-1].reshape(rows.shape).movedim(-1, axis).clone()
            if isinstance(values, tuple | list | torch.Tensor):
                return new if isinstance(values, torch.Tensor) else type(values)((new, *values[1:]))
            values[next(iter(values))] = new
            return values

        layer = self.concepts.layer
        hook = layer.register_forward_pre_hook if site.use_input else layer.register_forward_hook
        with hook(lambda *arguments: visit(arguments[-1])):
            return self.model(**self.inputs | changes), seen[site.call or 0]

    def target(self, output):
        """What each task explains by default, written out again."""
        if self.task == "spans":
            ids = self.inputs["input_ids"][0].tolist()
            spans = [(i, j) for i in range(ids.index(2) + 1, len(ids) - 1) for j in range(i, len(ids) - 1)]
            starts, ends = torch.tensor(spans).T
            now, intact = (x.start_logits[0, starts] + x.end_logits[0, ends] for x in (output, self.intact))
            return margin(now, intact)
        if self.task == "embedding":
            is_pooled = "pixel_values" in self.inputs and "pooler_output" in output
            now, own = (x.pooler_output[0] if is_pooled else x[0][0].mean(0) for x in (output, self.intact))
            return now @ own.detach() / (own @ own).detach()
        if "predicted_depth" in output:
            return output.predicted_depth.mean()
        now, own = output.logits[0], self.intact.logits[0].detach()
        if self.task == "tags":
            return margin(now[1:-1], own[1:-1])
        if self.task == "sequence_to_sequence":  # The target's words, between its start and end tokens.
            return now.log_softmax(1).gather(1, self.inputs["labels"].T)[1:-1].sum()
        if self.task == "next_token":
            return margin(now[-1], own[-1])
        if self.task == "dense":
            commonest = own.argmax(0).flatten().bincount().argmax()
            return now[commonest][own.argmax(0) == commonest].mean()
        if self.task == "detection":
            return now[:, :-1].flatten()[own.softmax(1)[:, :-1].argmax()]
        if self.task == "regression":
            ids = self.inputs["input_ids"]
            blank = self.run(input_ids=ids.masked_fill(ids > 4, self.concepts.facts.blank_token))[0].logits[0]
            return now[(own - blank).abs().argmax()]
        return now[own.argmax()] if self.task == "labels" or len(own) == 1 else margin(now, own)

    def without_first_feature(self):
        if "pixel_values" in self.inputs:
            pixels = self.inputs["pixel_values"].clone()
            pixels[..., : pixels.shape[2] // 2, : pixels.shape[3] // 2] = 0
            return self.run(pixel_values=pixels)[0]
        return self.run(
            input_ids=self.inputs["input_ids"].index_fill(1, torch.tensor(1), self.concepts.facts.blank_token)
        )[0]


def first_cell(output, batch=None):
    values = output.get("logits", output.get("start_logits", output[0]))
    return values.flatten(1)[:, 0]


def check(architecture, model):
    """Raises an AssertionError where a result is wrong. Returns the flags and warnings that came with the results."""
    examples, is_text = architecture.examples(), not architecture.takes_pictures
    modality = (
        Text(tokenizer(architecture.kind == "next_token")) if is_text else Images(lambda x: x, regions=2)
    )
    concepts = LayerConceptGraph(model, modality=modality).fit(examples)
    if not concepts.facts.repeatable:
        raise Warned("The fit warns that the model samples.")
    units, some = concepts.units, examples[:3]
    assert concepts.facts.task == architecture.task and len(units), (concepts.facts.task, len(units))
    codes = concepts.codes(some, per="position")
    shares = concepts.attribute(some, target=first_cell, method="gradient")
    effects, by_code = (
        concepts.ablation_effects(some, [units[0].neurons]),
        concepts.attribute(some, method="code"),
    )
    in_unit = torch.from_numpy(units.membership == 0)
    for number in (0, 2):  # The shortest text, which a batch would pad, and the longest.
        oracle = Oracle(architecture, concepts, some[number])
        rows, value = oracle.rows.detach(), oracle.target(oracle.intact).item()
        length = (
            min(len(rows), oracle.inputs["input_ids"].shape[1] + 3 * ("prompt" in architecture.adapter))
            if is_text
            else None
        )
        expected = units.codes(rows)[:length] if rows.ndim > 1 else units.codes(rows)
        close(codes[number][: len(expected)], expected, "codes", 0.02)
        output, leaf = oracle.run(lambda rows: rows.detach().requires_grad_())
        cells = (
            (leaf * torch.autograd.grad(first_cell(output), leaf)[0])
            .detach()
            .reshape(-1, units.n_neurons)
            .sum(0)
        )
        close(shares[number], [cells[unit.neurons.tolist()].sum() for unit in units], "gradient")
        ablated = oracle.run(lambda rows: rows * ~in_unit)[0]
        close(value - effects[number, 0], oracle.target(ablated).item(), "ablation", 1e-3)
        replay = Replayer(concepts.fitted.hook_point).start(concepts.encode(some[number : number + 1]))[3]
        replayed = replay(lambda rows: rows * ~in_unit)
        close(first_cell(replayed).item(), first_cell(ablated).item(), "a replay from the layer", 1e-3)
    close(by_code[:1], [concepts.explain(some[:1])[0].shares], "shares in a batch", 0.05)
    (ledger,) = concepts.explain(some[2:], first_cell)
    base = first_cell(oracle.run(lambda rows: units.dictionary.encode(rows.detach()).offset)[0]).item()
    close([ledger.output, ledger.base], [first_cell(oracle.intact).item(), base], "the ledger's ends", 1e-3)
    if ledger.adds_up:  # Otherwise the ledger says so itself, and that is listed among the notes.
        entries = np.append(ledger.shares, ledger.remainder)
        gap = abs(entries.sum() - (first_cell(oracle.intact).item() - base))
        assert gap <= 0.1 * np.abs(entries).sum() + 2e-5, (
            f"the ledger misses the model's own change by {gap:.2g}"
        )

    methods = ["concepts", "balanced", "integrated_gradients", "omission"]
    (result,) = compare(concepts, some[2:], methods=methods, curve_steps=1)
    omitted = oracle.target(oracle.without_first_feature()).item()
    close([result.output, result.output - result.scores["omission"][0]], [value, omitted], "compare", 1e-3)
    assert np.isfinite(result.to_dataframe()).all(axis=None)
    best = next(unit.prototypes[0] for unit in units if unit.prototypes)
    if is_text and best.position is not None:
        ids = Oracle(architecture, concepts, best.example).inputs["input_ids"][0]
        assert best.excerpt.word == WORDS[ids[best.position - 3 * ("prompt" in architecture.adapter)]], (
            "a prototype's word"
        )
    notes = {
        flag
        for flags in result.flags.values()
        for flag in flags.split("; ")
        if "rule" in flag or "gradient" in flag
    }
    notes |= {"the ledger does not add up"} if not ledger.adds_up else set()
    notes |= {"equal lengths only"} if concepts.facts.padding_side is None else set()
    notes |= {"no boxes"} if not is_text and concepts.facts.patch_grid is None else set()
    return sorted(notes)


def outcome(architecture):
    """ "right", "refused", "wrong" or "crashed", and the details. A refusal is an error of this package's own."""
    model = architecture.model()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return "right", "; ".join(check(architecture, model))
    except AssertionError as error:
        return "wrong", str(error)
    except Warned as error:
        return "refused", str(error)
    except Exception as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        is_own = (
            isinstance(error, ValueError) and "netinterp_captum" in last.filename and "raise" in last.line
        )
        return (
            ("refused", str(error))
            if is_own
            else ("crashed", "".join(traceback.format_exception(error)[-4:]))
        )
