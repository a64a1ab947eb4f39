site_name: seedsched
use_directory_urls: false # so that pages also open from a folder; search needs `mkdocs serve`
theme: {name: readthedocs, highlightjs: false}
hooks: [scripts/docs_sources.py]
extra_css: [site.css]
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
not_in_nav: /source/
markdown_extensions: [md_in_html, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            members_order: source
            filters: ["!^_"]
nav:
  - Contents: index.md
  - Start: [tutorial.md, concepts.md, install.md]
  - In your code:
      - daemon.md
      - recipes/workers.md
      - rllib.md
      - drop-in.md
      - recipes/cleanrl.md
      - recipes/stable-baselines3.md
      - recipes/torchrl.md
      - own-loop.md
      - arrays.md
      - migrating.md
  - Results: [evaluation.md, report.md, study.md]
  - Recipes:
      - recipes/subprocesses.md
      - recipes/several-ranks.md
      - recipes/tune.md
      - recipes/slurm.md
      - recipes/own-strategy.md
      - recipes/named-tasks.md
      - recipes/fine-tuning.md
      - recipes/wandb.md
  - Reference:
      - configuration.md
      - level-files.md
      - commands.md
      - environments.md
      - strategies.md
      - steering.md
      - exactness.md
      - operations.md
      - api.md
  - Background: [evidence.md, methods.md, performance.md, architecture.md]
