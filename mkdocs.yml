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
  - Start: [tutorial.md, concepts.md]
  - Recipes:
      - recipes/workers.md
      - recipes/cleanrl.md
      - recipes/stable-baselines3.md
      - recipes/torchrl.md
      - recipes/subprocesses.md
      - recipes/wandb.md
      - recipes/several-ranks.md
      - recipes/tune.md
      - recipes/fine-tuning.md
      - recipes/own-strategy.md
      - recipes/named-tasks.md
      - recipes/slurm.md
      - migrating.md
  - Reference:
      - install.md
      - configuration.md
      - level-files.md
      - commands.md
      - report.md
      - study.md
      - strategies.md
      - steering.md
      - rllib.md
      - drop-in.md
      - own-loop.md
      - arrays.md
      - environments.md
      - daemon.md
      - exactness.md
      - api.md
  - Background: [evidence.md, performance.md, architecture.md]
