"""Make the pictures in docs/images: a report on DistilBERT, fitted to reviews that a small grammar generates.

    python -m benchmarks.readme_picture

It needs Chromium on the PATH.
"""

import io
import random
import re
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from netinterp_captum import LayerConceptGraph, Text, write_report

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FOLDER = Path(__file__).parents[1] / "docs" / "images"
N_REVIEWS = 1200
EXPLAINED = "The rooms were cramped, but a wonderful breakfast and the friendly staff made up for it."

WORDS = {
    "place": "hotel restaurant cafe museum theater inn bar gallery resort market bakery cinema",
    "room": "room lobby kitchen bathroom terrace garden balcony hallway pool bedroom",
    "food": "soup pasta bread salad steak pizza chicken rice cake cheese salmon curry",
    "drink": "coffee wine tea beer juice cider lemonade whisky",
    "work": "film novel play album show documentary comedy musical thriller concert",
    "part": "plot script ending dialogue story soundtrack acting pacing premise finale",
    "staff": "waiter chef manager guide director author singer driver owner receptionist",
    "kin": "mother father sister brother daughter son wife husband aunt grandmother",
    "city": "Paris Tokyo Lisbon Chicago Cairo Berlin Sydney Rome Dublin Mumbai Oslo Lima",
    "origin": "French Italian Japanese Mexican Greek Indian Spanish Thai Irish Korean",
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "month": "January March April June July August October December",
    "count": "two three four five six seven eight ten twelve twenty",
    "span": "minutes hours days weeks nights months",
    "colour": "red blue green yellow white black purple orange golden grey",
    "animal": "dog cat horse parrot rabbit goat puppy monkey",
    "vehicle": "train bus taxi ferry plane boat tram bicycle",
    "weather": "rain snow wind fog sunshine storm heat thunder",
    "nature": "river lake mountain forest beach valley harbor island",
    "music": "piano guitar violin drums trumpet cello choir",
    "size": "huge tiny small large narrow enormous vast little",
    "moved": "walked drove ran climbed wandered sailed rushed strolled",
    "said": "said told_us claimed explained insisted promised admitted",
    "very": "very really truly quite extremely utterly rather incredibly",
    "often": "always often usually sometimes rarely seldom",
    "may": "might could would should may",
    "great": "wonderful superb excellent brilliant lovely terrific splendid marvelous delightful great",
    "kind": "friendly warm gracious generous cheerful patient charming helpful",
    "funny": "funny witty hilarious playful clever amusing",
    "tasty": "delicious fresh tender crisp fragrant tasty",
    "loved": "loved adored enjoyed admired liked cherished",
    "awful": "terrible awful dreadful horrible lousy appalling poor pathetic",
    "dull": "dull boring tedious bland lifeless predictable tiresome flat",
    "dirty": "dirty filthy smelly damp greasy moldy stale",
    "rude": "rude arrogant hostile careless grumpy lazy",
    "hated": "hated regretted disliked resented loathed",
    "angry": "angry furious upset annoyed miserable frustrated",
}
SETTINGS = (
    "we {moved} to the {place} on {day}",
    "my {kin} and I spent {count} {span} in {city}",
    "we took the {vehicle} from {city} in {month}",
    "the {place} stands beside a {size} {nature}",
    "a {colour} {animal} slept under the table",
    "we came in out of the {weather}",
    "someone played the {music} in the {room}",
    "I ordered {food} with a glass of {drink}",
    "the {staff} {said} it {may} take {count} {span}",
    "my {kin} {often} picks {origin} food",
    "the {room} had {size} windows and {colour} walls",
    "we {moved} along the {nature} through the {weather}",
    "this {origin} {work} opened in {city} last {month}",
    "tickets cost {count} dollars",
    "our {vehicle} left before {day} morning",
    "the {work} is about a {staff} and her {animal}",
)
VERDICTS = {
    "positive": (
        "the {part} is {very} {great}",
        "our {staff} was {kind} and {kind}",
        "we {loved} the {tasty} {food}",
        "it is a {funny}, {great} {work}",
        "the view of the {nature} was {great}",
        "my {kin} {loved} every minute",
        "the {food} was the best I have had in {city}",
        "a {great} {place} with {tasty} {drink} is hard to leave",
        "we laughed at the {funny} {part} for {span}",
    ),
    "negative": (
        "the {part} is {very} {dull}",
        "our {staff} was {rude} and {rude}",
        "we {hated} the {dirty} {room}",
        "it is a {dull}, {awful} {work}",
        "the {food} tasted {awful}",
        "my {kin} left {very} {angry}",
        "the {room} was too {size} and never clean",
        "nothing about this {dull} {work} works",
        "the {drink} was worse than the {dirty} {food}",
    ),
}
FORMS = (
    "{0}, and {1}.",
    "{0}; {1}.",
    "{1} because {0}.",
    "although {0}, {1}.",
    "{0}, but {1}.",
    "when {0}, {1}.",
)


def reviews(count: int) -> tuple[list[str], list[str]]:
    draw = random.Random(0)
    texts, labels = [], draw.choices(list(VERDICTS), k=count)
    for label in labels:
        text = draw.choice(FORMS).format(draw.choice(SETTINGS), draw.choice(VERDICTS[label]))
        text = re.sub(r"\{(\w+)\}", lambda slot: draw.choice(WORDS[slot[1]].split()), text)
        text = re.sub(r"\ba (?=[aeiou])", "an ", text.replace("_", " "))
        texts.append(text[0].upper() + text[1:])
    return texts, labels


def photograph(report: Path, unit: int) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 770}, device_scale_factor=1.5)

        def save(name: str) -> None:
            picture = Image.open(io.BytesIO(page.screenshot(animations="disabled"))).convert("RGB")
            picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(
                FOLDER / name, optimize=True
            )

        page.goto(report.as_uri())
        save("report.png")
        page.click(f'.map a[data-unit="{unit}"]')
        page.mouse.move(0, 0)
        save("unit.png")
        page.click('nav a[href="#comparisons"]')
        save("comparison.png")


def main() -> None:
    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    concepts = LayerConceptGraph(model, modality=Text(AutoTokenizer.from_pretrained(MODEL)))
    concepts.fit(*reviews(N_REVIEWS), show_progress=True)
    praise = max(
        concepts.units, key=lambda unit: len(set(unit.top_words) & set(WORDS["great"].split()))
    ).index
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        report = write_report(
            concepts, Path(scratch) / "report.html", examples=[EXPLAINED], title="DistilBERT"
        )
        photograph(report, praise)


if __name__ == "__main__":
    main()
