site_name: ekfac
site_description: K-FAC and EKFAC preconditioners for PyTorch
theme:
  name: readthedocs
nav:
  - Start here: index.md
  - Choosing and tuning: tuning.md
  - Models and loops: support.md
  - The mathematics: mathematics.md
  - Checkpoints: checkpoints.md
  - Scaling out: scaling.md
  - Influence, uncertainty and sampling: curvature.md
  - New layers and methods: extending.md
  - Migration: migration.md
  - Questions: questions.md
  - Benchmarks: benchmarks.md
  - API reference: api.md
markdown_extensions:
  - tables
  - fenced_code
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_options:
              warn_unknown_params: false
