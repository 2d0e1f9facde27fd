"""The size and the cost of the HTML report: ``python -m benchmarks.report``.

It needs Playwright, Chromium on the PATH, and the data of tutorials/corpora.py. The fits are kept in ``--folder``,
beside the reports. Times are processor seconds, and leave out the fit.
"""

import argparse
import shutil
import time
from pathlib import Path

import pandas as pd
import transformers
from playwright.sync_api import sync_playwright

import netinterp_captum as nc
from tutorials.corpora import load_imagewoof, load_table, load_wikitext

LONG = 700  # words
SEARCH = """query => {
  const box = Object.assign(document.getElementById("search"), { value: query }), start = performance.now();
  box.dispatchEvent(new Event("input"));
  document.body.offsetHeight;  // This waits for the layout.
  return performance.now() - start;
}"""


def sentences():
    return load_table("sst", "train").text.sample(800, random_state=0), None


def pictures():
    images, table = load_imagewoof("train")
    return images, table.label.tolist()


def paragraphs():
    return [" ".join(paragraph.split()[:32]) for paragraph in load_wikitext("valid")[:500]], None


MODELS = {
    "bert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "SequenceClassification",
        sentences,
    ),
    "resnet": ("microsoft/resnet-50", "ImageClassification", pictures),
    "gpt2": ("openai-community/gpt2", "CausalLM", paragraphs),
}


def fitted(key, folder):
    (name, head, data), path = MODELS[key], folder / f"{key}.safetensors"
    model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name)
    if data is pictures:
        modality = nc.Images(transformers.AutoImageProcessor.from_pretrained(name))
    else:
        modality = nc.Text(transformers.AutoTokenizer.from_pretrained(name))
    if not path.exists():
        nc.LayerConceptGraph(model, modality=modality).fit(*data()).save(path)
    return nc.LayerConceptGraph.load(path, model, modality=modality)


def response(path, browser):
    page = browser.new_page()
    page.goto(path.resolve().as_uri())
    row = {
        "opens in ms": page.evaluate("performance.getEntriesByType('navigation')[0].domComplete"),
        "slowest search in ms": max(page.evaluate(SEARCH, query) for query in ("s", "sh", "the", "")),
    }
    page.close()
    return row


def measure(concepts, path, browser, **options):
    start = time.process_time()
    nc.write_report(concepts, path, **options)
    row = {"units": len(concepts.units), "latents": len(concepts.latents), "MB": path.stat().st_size / 1e6}
    row |= {"seconds": time.process_time() - start} | response(path, browser)
    print(path.name, row, flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache" / "netinterp" / "report")
    options, rows = parser.parse_args(), {}
    options.folder.mkdir(parents=True, exist_ok=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for key in options.models:
            concepts = fitted(key, options.folder)
            rows[key] = measure(concepts, options.folder / f"{key}.html", browser)
            if key == "bert":
                text = " ".join(" ".join(load_table("imdb", "test").text[:20]).split()[:LONG])
                path = options.folder / "long.html"
                rows[f"bert, {LONG} words"] = measure(concepts, path, browser, examples=[text])
    print(pd.DataFrame(rows).T.round(1).to_string())


if __name__ == "__main__":
    main()
