site_name: jaxfda
docs_dir: ../docs
site_dir: ../site
theme:
  name: material
  font: false
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_", "!^(at|residuals|read_sites|rows|width|learn)$"]
nav:
  - Quick start: index.md
  - questions.md
  - data.md
  - records.md
  - recipes.md
  - components.md
  - expectiles.md
  - tail-benchmarks.md
  - effects.md
  - uncertainty.md
  - own-estimator.md
  - monte-carlo.md
  - methods.md
  - simulations.md
  - jax.md
  - performance.md
  - from-r.md
  - reference.md
  - design.md
