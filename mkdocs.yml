site_name: langevin_jax
site_description: Fast Langevin samplers for JAX that tell you their error.
strict: true
exclude_docs: "*.py*"

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - quickstart.md
  - conventions.md
  - Guides:
      - sample.md
      - simulate.md
      - integrators.md
      - error-control.md
      - stochastic-gradients.md
      - flows.md
      - backends.md
      - scaling.md
      - ecosystem.md
      - plots.md
      - extending.md
  - Reference:
      - diagnostics.md
      - theory.md
      - benchmarks.md
      - calls.md
      - architecture.md
      - api.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            extensions: [docs/fence_examples.py]
            filters: ["!^_"]
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
