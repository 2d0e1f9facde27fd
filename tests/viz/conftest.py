"""Small fits of every kind of example, and a browser that has no network."""

import os
import random
import shutil

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from transformers import PreTrainedTokenizerFast

from netinterp_captum import GraphCommunities, Images, LayerConceptGraph, Text, compare

matplotlib.use("agg")

TOPICS = (
    ("apple", "pear", "plum"),
    ("<b>bold</b>", '"quoted"', "</script><i>&amp;"),
    ("$5", "$x^$", "\\frac{100%"),
    ("שלום", "مرحبا", "👩‍🔬"),
)
LABELS = ("fruit", "<u>'mark\"up</u>", "_$1 or $^", "תווית 🙂")
SIZES = (9, 7, 5, 3)
WEIGHTS = (0.1, 0.2, 3.0, 1.0)


class Topics(nn.Module):
    """Topic t drives its own SIZES[t] neurons, and each of those adds WEIGHTS[t] to class t."""

    def __init__(self, words):
        super().__init__()
        owner = torch.arange(4).repeat_interleave(torch.tensor(SIZES))
        topic = torch.tensor(
            [next((t for t, members in enumerate(TOPICS) if w in members), -1) for w in words]
        )
        noise = 0.05 * torch.randn(len(words), len(owner), generator=torch.Generator().manual_seed(0))
        self.embedding = nn.Embedding.from_pretrained((topic[:, None] == owner) + noise)
        self.hidden = nn.Identity()
        self.register_buffer("head", (owner[:, None] == torch.arange(4)) * torch.tensor(WEIGHTS))

    def forward(self, input_ids, attention_mask):
        return (self.hidden(self.embedding(input_ids)) * attention_mask[..., None]).sum(1) @ self.head


@pytest.fixture(scope="session")
def topics():
    """Unit t is topic t. Its words and its label are full of markup, dollars, or right-to-left text."""
    fillers = [f"word{number}" for number in range(150)]
    words = ["[UNK]", *sum(TOPICS, ()), *fillers]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    modality = Text(
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="[UNK]"), split_into_words=True
    )
    draw = random.Random(0)
    examples = [
        [draw.choice(TOPICS[i % 4]), *draw.sample(fillers, 3), draw.choice(TOPICS[i % 4])] for i in range(240)
    ]
    discovery = GraphCommunities.paper(partition="components", min_penalty=0.5)
    concepts = LayerConceptGraph(Topics(words), "hidden", modality=modality, discovery=discovery)
    concepts.fit(examples, LABELS * 60)
    assert [len(unit.neurons) for unit in concepts.units] == list(SIZES)
    return concepts.rename({index: " / ".join(words) for index, words in enumerate(TOPICS)})


@pytest.fixture(scope="session")
def comparison(topics):
    examples = [["word1", "$5", "<b>bold</b>", "$x^$"], ["שלום", "👩‍🔬", "apple"]]
    return compare(topics, examples, methods=["concepts", "saliency", ("lime", {"n_samples": 50}), "random"])


@pytest.fixture(scope="session")
def spots():
    """Wide pictures, cropped to their middle, with a red or a green square. One unit sees each colour."""
    draw, pictures = np.random.default_rng(0), []
    for index in range(60):
        pixels = draw.integers(0, 30, (96, 160, 3), dtype=np.uint8)
        row, column = 24 * draw.integers(4, size=2)
        pixels[row : row + 24, 32 + column : 56 + column, index % 2] = 150 + index
        pictures.append(Image.fromarray(pixels))

    def preprocess(picture):
        return torch.tensor(np.array(picture.crop((32, 0, 128, 96)))).permute(2, 0, 1) / 255

    torch.manual_seed(0)
    model = nn.Sequential(nn.AvgPool2d(24), nn.Conv2d(3, 7, 1, bias=False), nn.Flatten(), nn.Linear(112, 2))
    model[1].weight.data = (torch.eye(3)[[0] * 4 + [1] * 3] + 0.02 * torch.randn(7, 3))[..., None, None]
    discovery = GraphCommunities.paper(partition="components", min_penalty=0.5)
    concepts = LayerConceptGraph(model, "1", modality=Images(preprocess, regions=4), discovery=discovery)
    return concepts.fit(pictures, [0, 1] * 30)


@pytest.fixture(scope="session")
def many():
    """300 units of two neurons, without labels."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(400, 600), nn.Identity(), nn.Flatten(), nn.Linear(1200, 2))
    model[0].weight.data = torch.randn(400, 300).repeat_interleave(2, 1) + 0.2 * torch.randn(400, 600)
    discovery = GraphCommunities.paper(partition="components", min_penalty=0.5)
    concepts = LayerConceptGraph(model, "1", discovery=discovery).fit(torch.randperm(400).view(200, 2))
    assert len(concepts.units) == 300
    return concepts


@pytest.fixture(scope="session")
def empty():
    torch.manual_seed(0)
    concepts = LayerConceptGraph(nn.Sequential(nn.Identity()), "0", discovery=GraphCommunities.paper())
    with pytest.warns(UserWarning, match="no units"):
        return concepts.fit(torch.randn(50, 4))


@pytest.fixture(scope="session")
def browser():
    stop = pytest.fail if os.environ.get("CI") else pytest.skip
    chromium = shutil.which("chromium")
    if chromium is None:
        stop("the pages are tested in Chromium, which is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a file offline. The test fails on any request, console message or script error."""
    contexts, problems = [], []

    def open_page(path, fragment="", **options):
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(20_000)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda r: r.url.startswith((path.as_uri(), "data:")) or problems.append(r.url))
        page.goto(path.as_uri() + fragment)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []
