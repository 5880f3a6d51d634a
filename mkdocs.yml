site_name: alf_ddp
site_description: "Reinforcement learning in PyTorch: the same run on any number of workers"
use_directory_urls: false  # so that the site opens from a folder
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: source/
hooks: [docs/hooks.py]

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

extra_css: [site.css]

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
            extensions: [docs/docstrings.py]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_bases: false
            members_order: source
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - concepts.md
      - recipes.md
      - tutorial.md
      - stable-baselines3.md
      - alf.md
      - robots.md
      - changelog.md
  - Training:
      - configuration.md
      - environments.md
      - algorithms.md
      - hard-tasks.md
      - structured-actions.md
      - multi-agent.md
      - callbacks.md
      - python.md
      - resuming.md
      - checkpoints.md
      - fine-tuning.md
  - Results:
      - runs.md
      - diagnosing.md
      - experiments.md
      - policies.md
  - Several workers:
      - distributed.md
      - exact.md
      - gpu.md
      - clusters.md
  - Your own code:
      - writing-an-algorithm.md
      - recording.md
      - tensor-environments.md
      - adaptive.md
      - bert.md
  - Measurements:
      - speed.md
      - benchmarks.md
      - platforms.md
  - API reference:
      - api/alf_ddp.md
      - api/training.md
      - api/environments.md
      - api/algorithms.md
      - api/networks.md
      - api/policies.md
      - api/comparison.md
      - api/recording.md
      - api/distributed.md
      - api/adaptive.md
  - Development:
      - contributing.md
      - architecture.md
