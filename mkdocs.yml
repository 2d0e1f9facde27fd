site_name: netinterp_captum
site_description: Find the concepts in a PyTorch model, explain its predictions by them, and fix its failures
site_dir: build/site
strict: true
use_directory_urls: false  # So that the site also works from a folder, without a server.
exclude_docs: hooks/
hooks: [docs/hooks/site.py]
watch: [netinterp_captum, CHANGELOG.md]
extra_css: [style.css]
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false  # Its fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      primary: blue grey
      accent: deep orange
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey
      accent: deep orange
extra:
  generator: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # The source is read, and never imported.
            extensions: [docs/hooks/docstrings.py]
            docstring_options: {returns_multiple_items: false, returns_named_value: false, warnings: false}
            docstring_section_style: list
            heading_level: 3
            members: false
            group_by_category: false
            merge_init_into_class: true
            separate_signature: true
            line_length: 90
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Home: index.md
  - Get started: getting-started.md
  - Explain:
      - A picture model: pictures.md
      - A text classifier: text.md
      - A language model: language-models.md
      - An embedding model: embeddings.md
  - Find and fix a failure: debugging.md
  - Go further:
      - models.md
      - comparison.md
      - evaluation.md
      - visuals.md
      - circuits.md
      - autoencoders.md
      - training.md
      - Tutorials: tutorials/README.md
  - How it works:
      - concepts.md
      - attribution.md
      - solver.md
  - Reference:
      - glossary.md
      - API:
          - api/fitting.md
          - api/modalities.md
          - api/explaining.md
          - api/debugging.md
          - api/measuring.md
          - api/drawing.md
          - api/discovery.md
      - targets.md
      - data.md
      - checks.md
      - command-line.md
      - file-format.md
      - architecture.md
      - benchmarks.md
      - reproduction.md
      - CHANGELOG.md
