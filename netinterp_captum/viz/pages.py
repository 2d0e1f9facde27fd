"""Rendering the templates, which escape everything that is put into them."""

import base64
import hashlib
import io
from collections.abc import Mapping
from typing import Any

import jinja2
from PIL import Image

from ..analysis.flags import explain_flags
from ..base.text import well_formed
from ..units.excerpts import Prototype
from .alignments import AlignmentTable
from .comparisons import mean_curves, method_styles, switching_text
from .continuations import WordTable
from .examples import TableRow, Window, drawable, latent_prototypes, pictures_in
from .explanation_view import ExplanationView
from .inputs import InputView
from .legend import Legend
from .pictures import TINY_SIZE, Picture, fit_within
from .style import counted, number, shorten
from .unit_map import caption, lay_out_units

MAX_IMAGE_BYTES, MIN_SCALE, N_SAMPLED = 6_500_000, 0.3, 60


def data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=70, lossless=max(image.size) <= TINY_SIZE, exact=True, method=2)
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()


def data_urls(images: Mapping[str, Image.Image]) -> dict[str, str]:
    """Images that would take more than ``MAX_IMAGE_BYTES`` together are all shrunk alike. Pages stretch them back."""

    def shrunk(image: Image.Image, scale: float) -> Image.Image:
        side = max(image.size)
        return fit_within(image, max(TINY_SIZE + 1, round(scale * side)))

    def estimate(scale: float) -> float:
        return len(images) / len(sample) * sum(len(data_url(shrunk(image, scale))) for image in sample)

    scale, sample = 1.0, [images[name] for name in sorted(images)[:N_SAMPLED]]  # The names are hashes.
    while len(sample) < len(images) and scale > MIN_SCALE and estimate(scale) > MAX_IMAGE_BYTES:
        scale *= 0.85
    return {name: data_url(shrunk(image, scale)) for name, image in images.items()}


ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
ENVIRONMENT.filters.update(
    number=number,
    counted=counted,
    shorten=shorten,
    data_url=data_url,
    data_urls=data_urls,
    pictures=pictures_in,
    whole_example=lambda item: drawable(Prototype(item.index, 0.0, item.example, excerpt=item.excerpt)),
    percent="{:.0%}".format,
    css_percent=lambda share: f"{100 * share:.4g}%",
    sha256=lambda text: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode(),
)
ENVIRONMENT.tests.update(
    picture=lambda shown: isinstance(shown, Picture),
    window=lambda shown: isinstance(shown, Window),
    table_row=lambda shown: isinstance(shown, TableRow),
    nan=lambda value: value != value,
)
ENVIRONMENT.globals.update(
    AlignmentTable=AlignmentTable,
    ExplanationView=ExplanationView,
    InputView=InputView,
    WordTable=WordTable,
    caption=caption,
    explain_flags=explain_flags,
    latent_prototypes=latent_prototypes,
    lay_out_units=lay_out_units,
    mean_curves=mean_curves,
    method_styles=method_styles,
    switching_text=switching_text,
    # A report sets these, and links to the units and latents that it names.
    unit_names={},
    latent_names={},
)


def render(template: str, legend: Legend | None = None, **context: Any) -> str:
    """Each image is embedded once, as a CSS class, however often the page shows it."""
    images: dict[str, Image.Image] = {}
    names: dict[int, str] = {}  # By the identity of an image that is kept in ``images``, and so stays alive.

    def image_class(image: Image.Image) -> str:
        if id(image) in names:
            return names[id(image)]
        # It is named by its content, since the outputs of a notebook share their styles.
        name = "p" + hashlib.blake2s(repr(image.size).encode() + image.tobytes(), digest_size=6).hexdigest()
        if images.setdefault(name, image) is image:
            names[id(image)] = name
        return name

    context |= {"legend": legend or Legend(), "images": images, "image_class": image_class}
    return well_formed(ENVIRONMENT.get_template(template).render(context))
