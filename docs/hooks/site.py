"""MkDocs hooks. With them, the same Markdown reads well in the repository and on the site."""

import json
import re
from pathlib import Path

from mkdocs.structure.files import File
from mkdocs.utils import get_relative_url

ROOT = Path(__file__).parents[2]
MOUNTED = ("CHANGELOG.md", "tutorials/README.md", "tutorials/*.ipynb", "tutorials/*.py")
FOUND_LAST = ("api/", "architecture", "benchmarks", "CHANGELOG", "file-format", "reproduction")
CODE_OR_SKIPPED = re.compile(r"<(a|pre|h\d|autoref)\b.*?</\1>|<code>([\w.]+)</code>", re.DOTALL)

# A page that is opened as a file may neither fetch the search index nor start a worker from another file.
# The theme then reads the index from a script, and this one starts the worker from its source text.
OFFLINE_SEARCH = """
if (location.protocol === "file:") {
  const source = URL.createObjectURL(new Blob([%s], {type: "text/javascript"}));
  window.Worker = class extends Worker { constructor() { super(source); } };
}
"""


def _api_links():
    """The page and the anchor of each name in the API reference."""
    links = {}
    for page in sorted((ROOT / "docs" / "api").glob("*.md")):
        text = page.read_text(encoding="utf-8")
        for path, members in re.findall(r"^::: (\S+)(?:\n.*\n +members: \[(.*)\])?", text, re.MULTILINE):
            name, url = path.rpartition(".")[2], f"api/{page.stem}.html"
            links[name] = url, path
            if name == "LayerConceptGraph":
                links |= {f"concepts.{member}": (url, f"{path}.{member}") for member in members.split(", ")}
    return links


def on_config(config):
    config.extra.setdefault("polyfills", []).append("offline-search.js")


def on_files(files, config):
    for pattern in MOUNTED:
        for path in sorted(ROOT.glob(pattern)):
            files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))


def on_page_markdown(markdown, page, **_):
    """On the site, the mounted files stand beside the manual's pages. A search finds the guides first."""
    page.meta["search"] = {"boost": 0.1 if page.file.src_uri.startswith(FOUND_LAST) else 1}
    if (ROOT / "docs" / page.file.src_uri).exists():
        return re.sub(r"\]\(\.\./(?=CHANGELOG\.md|tutorials/)", "](", markdown)
    markdown = re.sub(r"\[([^]]*)\]\(\.\./README\.md[^)]*\)", r"\1", markdown)  # It is not on the site.
    return re.sub(r"\]\((\.\./)?docs/", r"](\1", markdown)


def on_page_content(html, page, **_):
    """Link each public name that is set as code to its place in the API reference."""
    links = _api_links()

    def link(match):
        if match[2] not in links:
            return match[0]
        url, anchor = links[match[2]]
        return f'<a href="{get_relative_url(url, page.url)}#{anchor}">{match[0]}</a>'

    return CODE_OR_SKIPPED.sub(link, html)


def on_post_build(config):
    site = Path(config.site_dir)
    (worker,) = site.glob("assets/javascripts/workers/search.*.min.js")
    script = OFFLINE_SEARCH % json.dumps(worker.read_text(encoding="utf-8"))
    (site / "offline-search.js").write_text(script, encoding="utf-8")
    index = (site / "search" / "search_index.json").read_text(encoding="utf-8")
    (site / "search" / "search_index.js").write_text(f"var __index = {index}", encoding="utf-8")
