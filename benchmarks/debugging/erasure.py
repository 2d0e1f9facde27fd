"""A planted shortcut erased, beside retraining on clean data. Accuracy on clean and on reversed test data."""

import netinterp_captum as nc

from . import planted


def run(task, query, seed=0, n_fitted=2000):
    planted.seed_all(seed)
    clean, labels = task.training
    spoilt, reverse = (
        task.marked(task.training, planted.AGREEMENT),
        task.marked(task.test, 1 - planted.AGREEMENT),
    )

    def show(name, model):
        where = getattr(model, "erasure", {}).get("where", "")
        print(
            f"{name:28}{task.accuracy(model, task.test[0]):.3f}  {task.accuracy(model, reverse):.3f}  {where}",
            flush=True,
        )

    show("before", model := task.learn(spoilt, labels))
    data, known = spoilt[:n_fitted], labels[:n_fitted]
    concepts = nc.LayerConceptGraph(model, modality=task.modality).fit(data, known)
    defined = concepts.define("shortcut", list(map(task.mark, clean[:100])), clean[:100])
    show(f"defined ({defined.units[-1].accuracy:.2f})", nc.erase(defined, [-1], data))
    print(unit := concepts.search(query)[0], "of", len(concepts.units))
    show("discovered", nc.erase(concepts, [unit.index], data))
    show("discovered, with labels", nc.erase(concepts, [unit.index], data, labels=known))
    show("retrained on clean data", task.learn(clean, labels))


def words():
    run(planted.bag_of_words(), planted.WORD)


def pictures():
    task = planted.pictures()
    run(task, [task.mark(0 * task.training[0][0])])


def transformer():
    run(planted.transformer(), "tuesday", n_fitted=1000)
