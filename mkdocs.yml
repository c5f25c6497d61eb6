site_name: jinit
site_description: Weight initialization for JAX and Flax
strict: true
use_directory_urls: false # so that the site also opens from disk
exclude_docs: "*.py*"
hooks: [docs/hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - auto.md
  - schemes.md
  - rules.md
  - layers.md
  - init.md
  - redrawing.md
  - recycling.md
  - reading.md
  - port.md
  - checkpoints.md
  - recipes.md
  - mup.md
  - compat.md
  - configuration.md
  - diagnostics.md
  - scale.md
  - performance.md
  - architecture.md
  - API reference: [api/jinit.md, api/recipes.md, api/compat.md]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks.py:AsImported]
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_multiple_items: false, returns_named_value: false }
            filters: ["!^_"]
            separate_signature: true
            show_signature_annotations: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
