"""The paper's sentiment result, end to end."""

from netinterp_captum import BagOfWords, GraphCommunities, LayerConceptGraph
from tutorials.corpora import load_table
from tutorials.models import train_bag_of_words

WORDS = {
    "negative": {"worst", "bad", "dull", "mess", "stupid", "lacks", "flat", "suffers", "fails", "unfunny"},
    "positive": {
        "best",
        "powerful",
        "love",
        "fun",
        "solid",
        "remarkable",
        "wonderful",
        "refreshing",
        "beautiful",
        "enjoyable",
    },
}


def test_the_sentiment_model_has_a_negative_and_a_positive_unit(data_dir):
    table = load_table("sst", "train")
    classifier = train_bag_of_words(table.text, table.label)
    modality = BagOfWords(classifier.vectorizer)
    paper = LayerConceptGraph(
        classifier.model, "hidden", modality=modality, discovery=GraphCommunities.paper()
    )
    paper.fit(table.text, table.label, batch_size=256)
    for concepts in (paper, paper.refit(GraphCommunities())):
        top_words = concepts.prototypes(classifier.vectorizer.get_feature_names_out(), batch_size=256)
        for label, expected in WORDS.items():
            unit = max(concepts.units, key=lambda unit: unit.label_counts.get(label, 0))
            assert sum(unit.label_counts.values()) == 100 and unit.label_counts[label] >= 90
            assert expected & set(unit.top_words[:5])
            assert len(expected & {prototype.example for prototype in top_words[unit.index]}) >= 3
